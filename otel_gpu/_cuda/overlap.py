"""Marks spans that shared a device with a span that is neither their ancestor nor their descendant."""

from __future__ import annotations

from collections.abc import Iterator

from otel_gpu._cuda.usage import Usage


def _ancestors(owner: Usage) -> Iterator[Usage]:
    above = owner.parent
    while above is not None:
        yield above
        above = above.parent


class Overlaps:
    """The caller holds the device's lock."""

    def __init__(self) -> None:
        self._open: dict[Usage, None] = {}
        # The open spans that are not marked. They form one line of descent, so there are few.
        self._alone: dict[Usage, None] = {}
        self._in_order = True

    def enter(self, owner: Usage) -> None:
        opened, alone = self._open, self._alone
        if not opened:
            self._in_order = True
        elif not (self._in_order and len(alone) == len(opened) and next(reversed(alone)) is owner.parent):
            self._compare(owner)
        opened[owner] = None
        if not owner.overlapped:
            alone[owner] = None

    def _compare(self, owner: Usage) -> None:
        ancestors = set(_ancestors(owner))

        def unrelated(other: Usage) -> bool:
            if other in ancestors or other.ended:
                return False
            if owner in _ancestors(other):  # a generator resumes while a task that it started runs
                self._in_order = False
                return False
            return True

        if any(map(unrelated, reversed(self._open))):
            owner.overlapped = True
            for other in list(filter(unrelated, list(self._alone))):
                other.overlapped = True
                self._alone.pop(other, None)
        else:  # one that another thread ended just as it resumed never leaves by itself
            for other in [each for each in self._open if each.ended]:
                self.leave(other)

    def has_other(self, owner: Usage) -> bool:
        """Whether a span is open that is not one of this one's ancestors."""
        return bool(self._open) and not set(_ancestors(owner)).issuperset(self._open)

    def leave(self, owner: Usage) -> None:
        self._alone.pop(owner, None)
        self._open.pop(owner, None)
