"""Tells where an iteration ends, in a loop that has several optimizers.

After an update, the program either comes back to a place that it has passed in this iteration, or goes on to
another optimizer's half of it, as a GAN does. A place that is new after the first iteration begins another loop.
"""

from __future__ import annotations

import sys
import traceback
from dataclasses import dataclass, field

#: Any place that was passed while the program had only one optimizer.
UNKNOWN = 0


def place(subject: int = 0) -> int:
    """Stands for this thread's whole stack, together with the id of the module that is called there."""
    stack = traceback.walk_stack(sys._getframe())
    return hash((subject, *((id(frame.f_code), line) for frame, line in stack)))


@dataclass
class Iteration:
    first_place: int
    places: set[int] = field(default_factory=set)
    #: The ids of the optimizers that have stepped in it, in order. 0 stands for all that step inside backward.
    updaters: dict[int, None] = field(default_factory=dict)

    def is_new(self, at: int) -> bool:
        return self.places.isdisjoint((at, UNKNOWN))


class Rhythm:
    """What one loop's iterations have shown."""

    def __init__(self) -> None:
        self._recent: list[Iteration] = []
        #: The places at which an iteration goes on after an update.
        self._halves: set[int] = set()
        self._resumed_at: int | None = None
        #: An optimizer has stepped after the one that seemed to be the last.
        self.varies = False

    def begin(self, at: int) -> Iteration:
        if len(self._recent) == 2:
            before, between = self._recent
            if (
                at == before.first_place != between.first_place
                and not before.updaters.keys() & between.updaters
            ):
                self._halves.add(between.first_place)  # a half that comes only now and then
        self._resumed_at = None
        return Iteration(at)

    def note_update(self, iteration: Iteration, updater: int) -> None:
        if self._resumed_at is not None and updater not in iteration.updaters:
            self._halves.add(self._resumed_at)
        iteration.updaters[updater], self._resumed_at = None, None

    def is_last(self, updater: int) -> bool:
        """Whether no other optimizer is expected after this one."""
        usual = self._recent and list(self._recent[-1].updaters)[-1:] == [updater]
        return bool(usual) and not (self._halves or self.varies)

    def may_go_on(self, iteration: Iteration, at: int) -> bool:
        """After an update, at a fetch or at a call without gradients."""
        return iteration.is_new(at) and (bool(self._halves) or not self._recent)

    def goes_on(self, iteration: Iteration, at: int) -> bool:
        """After an update, where the program trains again."""
        self._resumed_at = at
        return iteration.is_new(at) and (at in self._halves or not self._recent)

    def end(self, iteration: Iteration) -> None:
        self._recent = [*self._recent[-1:], iteration]
