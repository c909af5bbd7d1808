"""The scalars and pictures of one step, some of them still on their way from the GPU."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from opentelemetry.trace import Span

from otel_gpu._cuda.readback import Readback
from otel_gpu._model import names, values

LOSS = "backward_loss"


class Part(NamedTuple):
    value: float | Readback
    #: How many numbers its mean stands for.
    weight: int = 1
    #: What a `GradScaler` has multiplied it by.
    factor: float | Readback = 1.0
    #: For a loss: where in the program it was made.
    origin: Hashable = None
    #: It is a further share of an earlier part's number, and no number of its own.
    adds_up: bool = False


class Recorded:
    def __init__(self) -> None:
        self.scalars: dict[str, list[Part]] = {}
        #: What the hooks record: those that are averaged, and those that are added up. The program's own come first.
        self.automatic: dict[str, list[Part]] = {}
        self.totals: dict[str, int] = {}
        #: The losses since the last update, whose optimizer is not known yet; and the name that the last ones got.
        self.losses: list[Part] = []
        self.last_loss = ""
        #: For each update that a `GradScaler` decided on: not 0 if it was skipped.
        self.overflows: list[Part] = []
        self.images: dict[str, list[Readback]] = {}

    def write_scalars(self, span: Span) -> dict[str, float]:
        """Puts each name's mean on the span, and returns them. One that did not arrive is left out."""
        if _mean(self.overflows):
            span.set_attribute(names.SKIPPED, True)
        found = ({} if self.last_loss else {LOSS: self.losses}) | self.automatic
        found.update((name, [Part(total)]) for name, total in self.totals.items())
        recorded = self.scalars | {name: parts for name, parts in found.items() if name not in self.scalars}
        self.scalars, self.automatic, self.losses = {}, {}, []
        means = {name: mean for name, parts in recorded.items() if (mean := _mean(parts)) is not None}
        if means and span.is_recording():
            if not all(map(math.isfinite, means.values())):
                span.set_attribute(names.NONFINITE, True)
            # The log has them all. On the span, room must stay for our own attributes within the SDK's 128.
            worst_first = sorted(means, key=lambda name: math.isfinite(means[name]))[:96]
            span.set_attributes(
                {names.SCALAR_PREFIX + name: values.number(means[name]) for name in worst_first}
            )
        return means

    def take_images(self) -> dict[str, list[Any]]:
        recorded, self.images = self.images, {}
        taken = {name: [copy.take() for copy in copies] for name, copies in recorded.items()}
        return {name: tensors for name, tensors in taken.items() if all(each is not None for each in tensors)}


def _number(value: float | Readback) -> float | None:
    if not isinstance(value, Readback):
        return value
    return None if (tensor := value.take()) is None else tensor.double().mean().item()


def _mean(parts: list[Part]) -> float | None:
    total = 0.0
    for part in parts:
        if (value := _number(part.value)) is None or not (factor := _number(part.factor)):
            return None
        total += value / factor * part.weight
    return total / sum(part.weight for part in parts if not part.adds_up) if parts else None
