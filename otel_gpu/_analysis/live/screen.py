"""What `watch` shows."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from statistics import median

from otel_gpu._analysis import phrases, stacks
from otel_gpu._analysis.live.watcher import Watcher
from otel_gpu._analysis.model import amount
from otel_gpu._analysis.results import Finding
from otel_gpu._analysis.runs.lives import HEARTBEAT_NS, Life
from otel_gpu._model import names
from otel_gpu._util.text import ABSENT, counted, duration, plain, table, width


def pace(watcher: Watcher) -> str:
    name, times = watcher.pace
    if not (times := times[-100 if name else -10 :]):
        return ""
    which = f" of {name}" if name else f", up to {max(one.last_step or 0 for one in watcher.lives)},"
    which = counted(len(times), "call" if name else "step") + which
    return f"The last {which} took {duration(median(times))} (median), at most {duration(max(times))}."


def finding(one: Finding) -> list[str]:
    return [
        f"{one.kind}: {one.summary}",
        f"  Next: {one.advice}",
        f"  Open: otel-gpu show --trace {one.trace_id}",
    ]


def frame(watcher: Watcher, note: str, columns: int, rows: int) -> list[str]:
    def room(line: str) -> int:
        return max(4, columns // (1 + (width(line) > len(line))))

    def wrapped(*lines: str) -> list[str]:
        return [
            part
            for line in map(plain, lines)
            for part in textwrap.wrap(line, room(line), subsequent_indent="  ")
        ]

    if watcher.run is None:
        return wrapped("Waiting for a run's spans.", note)[:rows]
    head, texts = (
        wrapped(watcher.run.sentence, pace(watcher), note),
        list(map(finding, watcher.findings.values())),
    )
    found = wrapped(
        *(line for text in texts for line in text), "No findings." * (watcher.is_settled and not texts)
    )
    if len(found) > (most := max(2, rows - len(head) - 6)):
        found = wrapped(*(text[0] for text in texts))
        found[most - 1 :] = ["..."] * bool(found[most - 1 :])
    numbers = [int(span.amount(names.STEP) or 0) for span in watcher.others]
    others = [[f"{len(numbers):,} more", _range(numbers), "nothing that stands out"]] * bool(numbers)
    ranks = table(_rows(watcher, max(3, rows - len(head) - len(found) - len(others) - 3)) + others, (0, 2))
    return [*head, "", *found, "", *(phrases.cut(line, room(line)) for line in ranks)][:rows]


def _rows(watcher: Watcher, most: int) -> list[list[str]]:
    """One for each process if they fit. Otherwise those that do the same share one: culprits first, then the fewest."""
    lives = sorted(watcher.lives, key=lambda life: (life.rank or 0, life.process))
    latest = max(life.end + life.offset for life in lives)
    blamed = {rank for one in watcher.findings.values() for rank in one.ranks or ()}
    groups: dict[tuple[object, str], list[Life]] = defaultdict(list)
    for life in lives:
        groups[life if len(lives) <= most else life.rank in blamed, _doing(watcher, life, latest)].append(
            life
        )
    order = sorted(groups.items(), key=lambda item: (item[0][0] is not True, len(item[1])))
    if order[most:]:
        order[most - 1 :] = [
            ((None, "other things"), [life for _, same in order[most - 1 :] for life in same])
        ]
    rows = [["pid" if lives[0].rank is None else "rank", "step", "doing"]]
    for (_, doing), same in order:
        who = phrases.ranks([life.rank for life in same if life.rank is not None]).partition(" ")[2]
        first = (
            f"{same[0].process.pid} on {same[0].process.host}" if same[0].rank is None else str(same[0].rank)
        )
        who = (
            who
            if 0 < len(who) <= 30
            else phrases.cut(first, 24) + f" and {len(same) - 1:,} more" * bool(same[1:])
        )
        rows.append([who, _range(step for life in same if (step := life.last_step) is not None), doing])
    return rows


def _range(numbers: Iterable[int]) -> str:
    ordered = sorted(set(numbers))
    return "-".join(map(str, ordered[:1] + ordered[1:][-1:])) or ABSENT


def _doing(watcher: Watcher, life: Life, latest: int) -> str:
    if life.fate != "running" and life.record:
        return life.fate
    calls = [span for one in watcher.kept([life]) for span in list(one.calls.values())[-200:]]
    last_call = max((span.end for span in calls), default=0)
    if (report := max(life.reports, key=lambda one: one.end, default=None)) and report.end > last_call:
        inside, line = report.attributes.get(names.STALLED_SPAN), stacks.line(stacks.of(report))
        return "stuck" + f" in {inside}" * bool(inside) + f" at {line}" * bool(line)
    if latest - life.end - life.offset > 2 * HEARTBEAT_NS:
        return "sending nothing"
    if not calls or (life.record and life.record.end > last_call + HEARTBEAT_NS // 5):
        return (
            f"at {line}, with no span ending" if (line := stacks.line(stacks.of(life.record))) else "starting"
        )
    recent = {span.id: span for span in calls if span.end > last_call - HEARTBEAT_NS // 2}
    calls = [span for span in calls if span.id in recent]
    own_ms = defaultdict(float, {"code with no span": (last_call - min(span.start for span in calls)) / 1e6})
    only_steps = all(span.role == names.STEP_ROLE for span in calls)  # as outside OTEL_GPU_RANKS
    for span in calls:
        own_ms[span.name] += (ms := span.host_ms if span.gpu_ms is None else span.gpu_ms)
        parent = recent.get(span.parent)  # a step also has the batch that was fetched before it began
        own_ms[parent.name if parent and span.end > parent.start else "code with no span"] -= ms
        if only_steps:
            parts, times = span.lists(names.WORK_SPANS, names.WORK_MS)
            for name, part in zip([*parts, "waits"], [*times, span.amount(names.WAITED_MS)], strict=False):
                own_ms[str(name)] += amount(part) or 0
                own_ms[span.name] -= amount(part) or 0
    return f"mostly in {max(own_ms, key=own_ms.__getitem__)}"
