"""The templates, and a waterfall in HTML, which the page and a notebook share."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jinja2

from otel_gpu._analysis.model import Span
from otel_gpu._analysis.phrases import cut, ranks
from otel_gpu._analysis.renderers import labels
from otel_gpu._analysis.trace import Interval, Node, Timeline
from otel_gpu._model import names
from otel_gpu._util.text import ABSENT, counted, duration, plain, size

_LONGEST_TEXT = 2000


class Bar(NamedTuple):
    kind: str  # host or gpu
    left: float  # in percent, like the width
    width: float


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: plain(cut(value, _LONGEST_TEXT)) if type(value) is str else value,
    )
    environment.filters.update(duration=duration, size=size, cut=cut)
    environment.globals.update(ABSENT=ABSENT, labels=labels, Timeline=Timeline, bars=_bars, is_wait=_is_wait)
    environment.globals.update(left_out_bars=_left_out_bars, counted=counted, ranks=ranks)
    return environment


def _bars(node: Node, timeline: Timeline) -> Iterator[Bar]:
    for kind, interval in zip(("host", "gpu"), timeline.bars(node), strict=True):
        if interval:
            first, last = (100 * moment / max(1, timeline.length) for moment in interval)
            yield Bar(kind, round(first, 2), round(last - first, 2))


def _left_out_bars(intervals: list[Interval], parent: Node, timeline: Timeline) -> list[Bar]:
    """Those that nearly touch become one bar."""
    bars: list[Bar] = []
    for start, end in sorted(intervals):
        node = parent._replace(span=parent.span._replace(start=start, end=end, attributes={}), gpu=None)
        _, left, width = next(_bars(node, timeline))
        left, right = max(0, min(100, left)), max(0, min(100, left + width))
        if bars and left < bars[-1].left + bars[-1].width + 1:
            last = bars.pop()
            left, right = last.left, max(right, last.left + last.width)
        bars.append(Bar("other", left, round(right - left, 2)))
    return bars


def _is_wait(span: Span) -> bool:
    blocking = names.OPERATION in span.attributes and span.attributes.get(names.ASYNC) is not True
    return blocking or span.role == names.WAIT_ROLE
