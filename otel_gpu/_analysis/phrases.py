"""Lists, ranks and shares as parts of a sentence."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import datetime, timezone
from itertools import groupby

_LISTED = 8


def listed(items: Sequence[str]) -> str:
    """Such as `a, b and c`, with a count for what is past the eighth."""
    shown = [*items[:_LISTED], f"{len(items) - _LISTED:,} more"] if items[_LISTED:] else items
    return f"{', '.join(shown[:-1])} and {shown[-1]}" if shown[1:] else "".join(shown)


def ranks(numbers: Collection[int]) -> str:
    """Such as `rank 3` or `ranks 0, 2 and 8-15`."""
    parts = []
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 3 else run
    return f"rank{'s' * (len(numbers) > 1)} {listed(parts)}"


def on_ranks(numbers: Collection[int] | None) -> str:
    return f" on {ranks(numbers)}" if numbers else ""


def moment(ms: float) -> str:
    """A time since the epoch."""
    return f"{datetime.fromtimestamp(ms / 1000, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


def cut(text: str, length: int) -> str:
    """In the middle, since names and messages differ at their ends too."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[length // 2 + 1 - length :]}"


def percent(share: float) -> str:
    return f"{share:.0%}"


def number(value: float) -> str:
    """Three digits, or all of a whole number's up to a billion."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
