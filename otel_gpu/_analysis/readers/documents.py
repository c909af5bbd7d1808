"""Splits text into JSON documents, and goes on after those that are damaged."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

from otel_gpu._analysis.model import Span
from otel_gpu._analysis.readers.formats import DOCUMENT_START, spans_in
from otel_gpu._analysis.readers.skipped import Skipped

MAX_VALUE_CHARACTERS = 16 << 20
MAX_DOCUMENT_CHARACTERS = 1 << 30

_TOKEN = re.compile(r"[^ \t\r\n\ufeff]")  # a byte-order mark can stand wherever files were joined
_TO_LAST_UNINDENTED_LINE = re.compile(r".*\n(?=[^\s\0\]}])", re.DOTALL)
_UNFINISHED_TOKEN = re.compile(r"[\w.+\\-]{0,12}(?:[\r\n]|\Z)")
_JSON_START = re.compile(r'\{\s*(?:["{}\0]|\Z)|\[')
_OBJECT_START = re.compile(r'\{\s*(?:["{\0]|\Z)|\[\s*\{\s*"')
_raw_decode = json.JSONDecoder().raw_decode


class _Scope(msgspec.Struct, gc=False):
    scope: Any
    #: They stay undecoded, so that only one at a time takes memory and the garbage collector's time.
    spans: list[msgspec.Raw]


class _Resource(msgspec.Struct, rename="camel", gc=False):
    resource: msgspec.Raw
    scope_spans: list[_Scope]


class _Request(msgspec.Struct, rename="camel"):
    resource_spans: list[_Resource]


class _Answer(msgspec.Struct, forbid_unknown_fields=True):
    result: _Request  # of Jaeger's v3 API


_decode_request, _decode_answer = msgspec.json.Decoder(_Request).decode, msgspec.json.Decoder(_Answer).decode


class TooLong(Exception):
    """The input is past a limit, which the message names."""


def read_text(chunks: Iterator[str], skipped: Skipped, damaged: Callable[[str], None]) -> Iterator[Span]:
    blocks = _blocks(chunks)
    for text in blocks:
        at = counted_to = 0
        more_blocks = 1
        while token := _TOKEN.search(text, at):
            start = token.start()
            skipped.line += text.count("\n", counted_to, start)
            counted_to = start
            try:
                document, at, is_sound = _document(text, start)
                spans: Iterable[Span] = filter(None, spans_in(document, skipped))
                if not is_sound:  # a damaged one is skipped whole
                    spans = list(spans)
            except ValueError as error:
                is_unfinished = isinstance(error, json.JSONDecodeError) and error.pos == len(text)
                if is_unfinished and (more := "".join(islice(blocks, more_blocks))):
                    more_blocks = 1 if start else 2 * more_blocks  # so that a long one is parsed few times
                    text, at, counted_to = text[start:] + more, 0, 0
                    _check_length(len(text))
                    continue
                following = DOCUMENT_START.search(text, max(at, start + 1))
                at = following.start() if following else len(text)
                if text[start] == "\0":
                    damaged(f"a run of zeros on line {skipped.line}")
                elif _OBJECT_START.match(text, start):
                    is_indented = re.match(r".\r?\n[ \t]", text[start : start + 4])
                    what = "the JSON that starts on line" if is_indented else "line"
                    damaged(f"{what} {skipped.line}, which is {_state(error)}")
                else:
                    skipped.text(text[start:at])
            else:
                yield from spans
        skipped.line += text.count("\n", counted_to)


def _document(text: str, start: int) -> tuple[Any, int, bool]:
    """The document at `start`, where it ends, and whether its shape is known to be right."""
    if not _JSON_START.match(text, start):  # json's own error takes time to count the lines before it
        raise ValueError("not JSON")
    if not start or text[start - 1] == "\n":
        end = text.find("\n", start) + 1 or len(text)
        with contextlib.suppress(ValueError):  # msgspec is faster, but only for a whole line of plain OTLP
            return _request(text[start:end]), end, True
    return *_raw_decode(text, start), False


def _request(line: str) -> dict[str, Any]:
    request = _decode_answer(line).result if line.startswith('{"result"') else _decode_request(line)
    entries = [
        {"resource": one.resource, "scopeSpans": list(map(msgspec.structs.asdict, one.scope_spans))}
        for one in request.resource_spans
    ]
    return {"resourceSpans": entries}


def _state(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"damaged ({'a number has thousands of digits' if 'set_int_max' in str(error) else error})"
    if error.msg.startswith("Unterminated") or _UNFINISHED_TOKEN.match(error.doc, error.pos):
        return "cut off"
    found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    cause = "zeros" if found[0] == "\0" else f"{error.msg.removesuffix(' at').lower()} at {found!r}"
    return "damaged (not UTF-8 text)" if found.startswith("\\x") else f"damaged ({cause})"


def _blocks(chunks: Iterator[str]) -> Iterator[str]:
    """The text in pieces that end before an unindented line, so that few documents are split."""
    parts: list[str] = []
    length = unbroken = 0
    for chunk in chunks:
        if "\n" in chunk and (whole := _TO_LAST_UNINDENTED_LINE.match(chunk)):
            yield "".join([*parts, whole[0]])
            parts, length, unbroken, chunk = [], 0, 0, chunk[whole.end() :]
        parts.append(chunk)
        _check_length(length := length + len(chunk))
        unbroken = 0 if "\n" in chunk or "{" in chunk else unbroken + len(chunk)
        if unbroken > MAX_VALUE_CHARACTERS:
            yield "".join("".join(parts).rpartition("\n")[:2])  # the whole lines before it
            raise TooLong(f"one value, or zeros or other data, of more than {MAX_VALUE_CHARACTERS >> 20} MiB")
    last = "".join(parts)
    parts.clear()
    yield last.rstrip("\0 \t\r\n") or last  # zeros at the end are space that a crash left unwritten


def _check_length(length: int) -> None:
    if length > MAX_DOCUMENT_CHARACTERS:
        raise TooLong("one JSON document of more than 1 GiB; save fewer traces in each")
