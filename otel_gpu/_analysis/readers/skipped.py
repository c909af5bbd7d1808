"""What was left out of one file, summed up in a few warnings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec import Raw

from otel_gpu._util.text import counted

T = TypeVar("T")

UNKNOWN = "JSON that holds no traces"


class Skipped:
    def __init__(self) -> None:
        self.line = 1  # where the document that is being read starts
        self.records: Counter[str] = Counter()  # those that are not traces, by what they are
        self.format = ""  # what the file is instead, if that is known
        self._damaged = self._last_damaged_line = self._text_lines = self._odd = 0
        self._first_damage = self._first_text = self._first_oddity = ""

    def damage(self, description: str) -> None:
        self._damaged += self.line != self._last_damaged_line
        self._last_damaged_line = self.line
        self._first_damage = self._first_damage or description

    def text(self, text: str) -> None:
        """Lines that never were traces, such as a program's own between the console exporter's."""
        self._text_lines += max(1, text.count("\n"))
        self._first_text = self._first_text or f"line {self.line}: {text[:40].splitlines()[0]!r}"

    def unless_odd(self, convert: Callable[..., T], *arguments: Any) -> T | None:
        """Converts the first argument, or counts it as odd."""
        try:
            return convert(*arguments)
        except KeyError as error:
            cause = f"{error} is missing"
        except (TypeError, AttributeError):
            cause = "a field has the wrong type"
        except (ValueError, ArithmeticError) as error:
            cause = str(error)
        self._odd += 1
        record = bytes(arguments[0]).decode(errors="replace") if type(arguments[0]) is Raw else arguments[0]
        self._first_oddity = self._first_oddity or f"line {self.line}: {cause} in {record!s:.120}"
        return None

    @property
    def is_only_another_format(self) -> bool:
        signs_of_telemetry = self._damaged or self._odd or self.records.keys() - {UNKNOWN}
        return bool(self._text_lines or self.records) and not signs_of_telemetry

    def warnings(self) -> Iterator[str]:
        if self._damaged:
            more = f", and {counted(self._damaged - 1, 'more damaged line')}" * (self._damaged > 1)
            yield f"skipped {self._first_damage}{more}"
        if self._odd:
            yield f"skipped {counted(self._odd, 'odd record')}, from {self._first_oddity}"
        if self._text_lines:
            yield f"skipped {counted(self._text_lines, 'line')} of other text, from {self._first_text}"
        for kind, count in self.records.items():
            yield f"skipped {counted(count, 'record')} of {kind}"
