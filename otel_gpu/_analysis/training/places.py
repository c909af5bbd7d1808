"""Where in an iteration time is spent: a span name under its ancestors' names."""

from __future__ import annotations

from typing import NamedTuple

from otel_gpu._model import names

BETWEEN_STEPS = "(between steps)"
#: Evaluation, generation and a model's loading have a share too, but only where they occur.
CATEGORIES = ("data", "compute", "communication", "checkpoint", "compile", "gc", "untraced")
#: The work that a program is there to do. Only its differences between ranks, or over time, are a loss.
USEFUL = ("compute", "evaluation", "generation")
LOADER_START = "loader_start"  # stands in for the role of a fetch that starts an epoch
CAUSES = {
    names.DATA_ROLE: "data",
    names.SAVE_ROLE: "checkpoint",
    names.LOAD_ROLE: "data",
    names.MODEL_ROLE: "model",
    names.COMPILE_ROLE: "compile",
    names.GC_ROLE: "gc",
}
BY_ROLE = CAUSES | {LOADER_START: "data", names.EVALUATION_ROLE: "evaluation"}
_DEEPEST = 32


class Phase(NamedTuple):
    """A coarse part of an iteration: a known cause wherever it is, or else one child of the step."""

    category: str
    name: str


class Place(NamedTuple):
    path: tuple[str, ...]  # from a step's child inwards; empty for a step's own time and between steps
    name: str
    phase: Phase
    waiting: bool
    role: str = ""  # of the span that gives the phase its category

    @property
    def category(self) -> str:
        """Ranks that exchange a checkpoint's parts are saving it, whereas other waits are communication."""
        return (
            "communication" if self.waiting and self.phase.category != "checkpoint" else self.phase.category
        )


class Places(list[Place]):
    """All places of a run. An iteration refers to one by its position here."""

    BETWEEN = 0

    def __init__(self) -> None:
        super().__init__([Place((), BETWEEN_STEPS, Phase("untraced", BETWEEN_STEPS), False)])
        self._positions: dict[tuple[int | None, str, str, bool], int] = {}

    def step(self, name: str) -> int:
        return self.part(name, name)

    def part(self, step: str, name: str) -> int:
        """A span that counts as the step's own work."""
        if (key := (None, name, step, False)) not in self._positions:
            self._positions[key] = len(self)
            self.append(Place((), name, Phase("compute", step), False))
        return self._positions[key]

    def under(self, parent: int, name: str, role: str, waiting: bool) -> int:
        if (position := self._positions.get((parent, name, role, waiting))) is None:
            above = self[parent]
            if above.waiting or (len(above.path) >= _DEEPEST and not waiting):
                return parent
            # An optimizer only calls its closure, which is the program's own work.
            path = () if role == names.CLOSURE_ROLE else above.path
            phase, cause = (above.phase, above.role) if path else (Phase("compute", name), "")
            generates = role == names.INFERENCE_ROLE and name == names.GENERATE_SPAN
            category = "generation" if generates else BY_ROLE.get(role)
            # The compiler makes its own garbage, and a model reads its own files.
            if category and phase.category not in ("compile", "model"):
                phase, cause = Phase(category, name), role
            position = self._positions[parent, name, role, waiting] = len(self)
            self.append(Place((*path, name), name, phase, waiting, cause))
        return position
