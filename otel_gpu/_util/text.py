"""Numbers and users' names as text for people."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence

ABSENT = "-"

#: Matches the files of code that is not the program's own.
LIBRARY_PATH = re.compile(
    r"[/\\](site-packages|dist-packages|lib[/\\]python3[.\d]*|otel_gpu)[/\\]|^<frozen"
    r"|[/\\]torch[/\\](_\w+|autograd|cuda|distributed|nn|optim|utils)\b"  # wherever torch was built
)


def duration(ms: float | None) -> str:
    if ms is None:
        return ABSENT
    if ms >= 999.5:
        return f"{_three_digits(ms / 1000)} s"
    return f"{ms:.3f} ms" if ms < 0.9995 else f"{_three_digits(ms)} ms"


def size(count: float | None) -> str:
    if count is None:
        return ABSENT
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{_three_digits(count / 2**power)} {unit}"
    return f"{count:.0f} B"


def _three_digits(number: float) -> str:
    return f"{number:,.{2 if number < 9.995 else 1 if number < 99.95 else 0}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def plain(text: str) -> str:
    """Spells out what a terminal would obey instead of showing: escapes, line breaks, direction marks."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def width(text: str) -> int:
    """How many terminal cells the text takes."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> list[str]:
    """Lines with aligned columns: those in `left` to the left, the rest to the right."""
    rows = [[plain(cell) for cell in row] for row in rows]
    # One very long name should not push every other row off the screen.
    widths = [min(72, max(map(width, column))) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - width(cell))
        return cell + padding if column in left else padding + cell

    return ["  ".join(padded(*entry) for entry in enumerate(row)).rstrip() for row in rows]
