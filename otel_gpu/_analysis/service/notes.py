"""What a verdict on a call needs and the store does not keep: attributes, links and failures."""

from __future__ import annotations

import functools
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Container, Iterator

from otel_gpu._analysis.model import Span
from otel_gpu._model import names

#: The attribute that stands for the size of a shape is named so, with the shape's attribute after it.
ELEMENTS = "elements of "
_MAX_KEYS = _MAX_TEXTS = 200  # an attribute with more texts is an id
_CORE_WAIT_MS = 10
#: What we measured says how slow a call was, and not why.
_RESULTS = re.compile(
    r"(gpu|host|otel_gpu|distributed|training|code|exception|error|thread|client)\.|net|generation\.tokens"
)
_SHAPE = re.compile(r"(?<=[\[(])\d{1,9}(?:, ?\d{1,9})*(?=,?[\])])|\b\d{1,9}(?:x\d{1,9})+\b")


class Notes:
    def __init__(self) -> None:
        self.links = array("q")  # the ids of both ends, alternating
        self.cancelled: set[int] = set()
        self.core_waits: dict[int, float] = {}  # the long ones, in milliseconds
        self.servers: set[str] = set()  # the names of a framework's request spans
        self.errors: dict[int, tuple[str, str]] = {}  # the name and the error's type of each failed span
        self.examples: dict[tuple[str, str], Span] = {}  # the first of each of those
        self._texts: dict[str, dict[str, int]] = defaultdict(dict)
        # By attribute, and whether it is text: spans' ids, and their numbers or the positions of their texts.
        self._columns: dict[tuple[str, bool], tuple[array[int], array[float]]] = {}

    def add(self, span: Span) -> None:
        own, attributes = hash(span.id), span.attributes
        for _, other in span.links:
            self.links.extend((own, hash(other)))
        if (ms := span.amount(names.HOST_CORE_WAIT_MS) or 0) >= _CORE_WAIT_MS:
            self.core_waits[own] = ms
        if span.is_server:
            self.servers.add(span.name)
        if span.failed:
            key = span.name, span.error_type
            first = self.examples.setdefault(key, span)
            self.errors[own] = first.name, first.error_type
            self.examples[key] = span if span.start < first.start else first
        elif names.CANCELLED in attributes:
            self.cancelled.add(own)
        for name in _traits(tuple(attributes)):
            if type(value := attributes[name]) in (int, float):
                self._append(name, False, own, value)
                continue
            if elements := _elements(text := str(value)[:200]):
                self._append(ELEMENTS + name, False, own, elements)
            if len(texts := self._texts[name]) <= _MAX_TEXTS:
                self._append(name, True, own, texts.setdefault(text, len(texts)))

    def _append(self, name: str, is_text: bool, own: int, value: float) -> None:
        if (name, is_text) not in self._columns and len(self._columns) < _MAX_KEYS:
            self._columns[name, is_text] = array("q"), array("d")
        if (column := self._columns.get((name, is_text))) and abs(value) < 1e18:
            column[0].append(own)
            column[1].append(value)

    def traits(self, ids: Container[int]) -> Iterator[tuple[int, str, str | float]]:
        """Each attribute of these spans: the span's id, the name and the value."""
        for (name, is_text), column in self._columns.items():
            if len(texts := list(self._texts[name]) if is_text else []) <= _MAX_TEXTS:
                for own, value in zip(*column, strict=True):
                    if own in ids:
                        yield own, name, texts[int(value)] if is_text else value


@functools.lru_cache(maxsize=1024)
def _traits(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if isinstance(key, str) and not _RESULTS.match(key)]


@functools.lru_cache(maxsize=1024)
def _elements(text: str) -> int:
    """Of the largest shape in a text such as `float32[8, 512]` or `1024x768`, or 0."""
    return max((math.prod(map(int, re.findall(r"\d+", one))) for one in _SHAPE.findall(text)), default=0)
