"""What sets slow iterations apart from usual ones: a span, a function, their inputs, a busy host or a hot card."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from statistics import fmean, median

from otel_gpu._analysis.training.gpu_clock import TOLERANCE_MS
from otel_gpu._analysis.training.places import BETWEEN_STEPS, Place, Places
from otel_gpu._analysis.training.sweep import Iteration
from otel_gpu._model.samples import GPU_BUSY, SYNCHRONIZE
from otel_gpu._util.text import duration

#: Slow iterations, each with the usual ones that it is to be compared with.
Contrast = Sequence[tuple[Iteration, Sequence[Iteration]]]
#: The fields of an iteration that say how much there was to do.
SIZES = {"tokens": "tokens", "elements": "input elements"}


def spread(items: Sequence[int], most: int = 1000) -> list[int]:
    """At most so many, evenly, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[i * (len(items) - 1) // (most - 1)] for i in range(most)]


def span(places: Places, contrast: Contrast, counts: Callable[[Place], bool]) -> tuple[str, float]:
    """The innermost span that explains most of the extra time in the places that count, and how much that is."""
    depths: dict[str, int] = {}

    def by_name(iteration: Iteration) -> dict[str, float]:
        times: dict[str, float] = defaultdict(float)
        for position, ms in iteration.times.items():
            if counts(place := places[position]):
                for name, depth in {name: i for i, name in enumerate(place.path or [place.name])}.items():
                    times[name] += ms
                    depths[name] = depth
        return times

    extra: dict[str, list[float]] = defaultdict(list)
    for slow, others in contrast:
        usual = list(map(by_name, others)) or [{}]
        for name, ms in by_name(slow).items():
            extra[name].append(ms - median(other.get(name, 0) for other in usual))
    totals = {name: sum(values) for name, values in extra.items()}
    most = max(totals.values(), default=0)
    explaining = (name for name, ms in totals.items() if ms >= min(most, 0.75 * most))
    name = max(explaining, key=lambda name: (depths[name], totals[name], name), default="")
    return name, median(extra[name] or [0])


def _sampled(name: str, iterations: Iterable[Iteration], hidden: bool = True) -> dict[str, float]:
    """By frame: the host's mean time in a span's own code, with or without what queued GPU work hid."""
    by_frame: dict[str, float] = defaultdict(float)
    for frames in (sampled := [one.frames for one in iterations]):
        for (inside, frame), ms in frames.items():
            if inside == name and (hidden or not frame.endswith(GPU_BUSY)):
                by_frame[frame.removesuffix(GPU_BUSY)] += ms / len(sampled)
    return by_frame


def unshared(slow: Iterable[Iteration], usual: Iterable[Iteration], extra_ms: float) -> float:
    """The part of a rank's extra time between steps that is its own, from 0 to 1.

    The usual hosts may run the same lines, unseen, while their GPUs wait for this rank. A line that only waits for
    queued GPU work, such as `.item()`, is not one of those: it delays nothing.
    """
    slow, usual = list(slow), list(usual)
    own, others = _sampled(BETWEEN_STEPS, slow), _sampled(BETWEEN_STEPS, usual)
    shared_ms = sum(
        min(ms, others[frame]) for frame, ms in _sampled(BETWEEN_STEPS, slow, hidden=False).items()
    )
    felt_ms = fmean(
        [one.times.get(Places.BETWEEN, 0) for one in usual] or [0]
    )  # by their GPUs, so it is no extra
    shared_ms = shared_ms - felt_ms if felt_ms < 0.75 * shared_ms else 0  # samples are not exact
    own_ms = max(extra_ms - shared_ms, sum(max(0, ms - others[frame]) for frame, ms in own.items()))
    return min(1, own_ms / extra_ms) if own_ms > extra_ms / 4 > 0 else 0


def function(name: str, slow: Iterable[Iteration], usual: Iterable[Iteration] = ()) -> str:
    """The frame that has most of the extra samples in a span's own time, such as `reward() at train.py:26`."""
    slow, others = list(slow), _sampled(name, usual)
    extra = {frame: ms - others.get(frame, 0) for frame, ms in _sampled(name, slow).items()}
    # A line that waits for the GPU must not be charged with the GPU's work.
    seen = {frame: min(ms, extra[frame]) for frame, ms in _sampled(name, slow, hidden=False).items()}
    is_noise = bool(others) and max(seen.values(), default=0) < max(extra.values(), default=0) / 10
    return "" if is_noise else _top(seen)


def between_steps(iterations: Iterable[Iteration], blamed: Collection[str]) -> tuple[str, str, float]:
    """The main function there, the line that waits for GPU work outside the step, and that work's part of the time.

    The `blamed` functions have findings of their own.
    """
    iterations = list(iterations)
    # What was still queued as the next step opened is the GPU's work too, though the host never waited for it.
    gaps = [(one.times.get(Places.BETWEEN, 0), one.lead_ms) for one in iterations]
    queued = sum(min(ms, lead_ms) for ms, lead_ms in gaps if lead_ms > TOLERANCE_MS) / (
        sum(ms for ms, _ in gaps) or 1
    )
    by_frame = _sampled(BETWEEN_STEPS, iterations, hidden=False)
    total_ms = sum(by_frame.values())
    waits = {frame: by_frame.pop(frame) for frame in list(by_frame) if frame.startswith(SYNCHRONIZE)}
    by_frame = {frame: ms for frame, ms in by_frame.items() if _named(frame) not in blamed}
    return (
        _top(by_frame),
        _top(waits).rpartition(" at ")[2],
        queued + (1 - queued) * sum(waits.values()) / (total_ms or 1),
    )


def own_functions(name: str, iterations: Iterable[Iteration], least: float) -> Iterator[tuple[str, float]]:
    """The functions that have at least this part of a step's own time, and do not wait for the GPU."""
    seen = _sampled(name, iterations, hidden=False)
    by_function: dict[str, dict[str, float]] = defaultdict(dict)
    for frame, ms in seen.items():
        if not frame.startswith(SYNCHRONIZE):
            by_function[frame.rpartition(":")[0]][frame] = ms
    for lines in by_function.values():
        if (part := sum(lines.values()) / (sum(seen.values()) or 1)) >= least:
            yield _top(lines), part


def _top(by_frame: dict[str, float]) -> str:
    by_function: dict[str, float] = defaultdict(float)
    for frame, ms in by_frame.items():
        by_function[frame.rpartition(":")[0]] += ms
    top = max(by_function, key=by_function.__getitem__, default="")
    if by_function[top] <= sum(ms for ms in by_function.values() if ms > 0) / 3:
        return ""
    return _named(max((one for one in by_frame if one.rpartition(":")[0] == top), key=by_frame.__getitem__))


def _named(frame: str) -> str:
    called, _, line = frame.removesuffix(")").partition(" (")
    return line if called == "<module>" else f"{called}() at {line}" if line else frame


def levels(contrast: Contrast, value: Callable[[Iteration], float]) -> tuple[float, float]:
    """Its mean in the slow iterations, and in the usual ones."""
    usual = [median(map(value, others)) for _, others in contrast if others]
    return fmean(value(slow) for slow, _ in contrast), fmean(usual or [0])


def other_cause(contrast: Contrast, extra_ms: float) -> tuple[str, str]:
    """The kind of cause that explains half of the extra time or more, with a clause about it; or nothing."""
    slow_ms, usual_ms = levels(contrast, lambda one: one.core_wait_ms)
    if slow_ms - usual_ms > extra_ms / 2 > 0:
        return "core", f"waits {duration(slow_ms)} a step for a CPU core, against {duration(usual_ms)}"
    work_ms = levels(contrast, lambda one: one.work_ms)[0]
    for key, noun in SIZES.items():
        slow, usual = levels(contrast, attrgetter(key))
        if usual and (slow - usual) * work_ms > slow * extra_ms / 3 > 0:
            return "size", f"has {slow:,.0f} {noun} a step, against {usual:,.0f}"
    return "", ""


def slower_for_its_size(contrast: Contrast) -> tuple[str, str] | None:
    """A cause with no kind, if a rank is slow also in the steps in which it has no more to do than the others."""
    for key, noun in SIZES.items():
        size = attrgetter(key)
        ratios = [
            one.work_ms / size(one) / median(other.work_ms / size(other) for other in others)
            for one, others in contrast
            if others and all(size(each) and each.work_ms for each in (one, *others))
            if 2 / 3 < size(one) / median(map(size, others)) <= 1
        ]
        if len(ratios) >= 3 and min(ratios) > 1.1:
            return "", f"takes {median(ratios):.1f} times as long for the same {noun}"
    return None


def lags(contrast: Contrast, extra_ms: float) -> bool:
    """Whether the usual hosts lose that time too, waiting for a core, and only hide it with their lead on the GPU."""
    own, usual = levels(contrast, lambda one: one.lead_ms > TOLERANCE_MS)
    return own < 0.5 < usual and levels(contrast, lambda one: one.core_wait_ms)[1] > extra_ms


def throttled(contrast: Contrast) -> str:
    """The reasons for which the card was slowed in most of the slow iterations, and not in the usual ones."""

    def common(iterations: Sequence[Iteration]) -> set[str]:
        counts = Counter(why.strip() for one in iterations for why in one.throttled.split(",") if why)
        return {reason for reason, count in counts.items() if count >= len(iterations) / 2}

    usual = common([one for _, others in contrast for one in others])
    return ", ".join(sorted(common([slow for slow, _ in contrast]) - usual))
