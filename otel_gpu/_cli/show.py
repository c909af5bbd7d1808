"""`otel-gpu show`: one trace as a waterfall, or as a file for Perfetto."""

from __future__ import annotations

import argparse
import dataclasses
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from otel_gpu._analysis import selection, trace
from otel_gpu._analysis.model import Process, Span, TraceError
from otel_gpu._analysis.readers import sources
from otel_gpu._analysis.renderers import perfetto, waterfall
from otel_gpu._cli import CommandError, common
from otel_gpu._util.text import counted, duration, plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source_arguments(parser)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--latest", action="store_true", help="the most recent trace (default)")
    which.add_argument("--slowest", action="store_true", help="the trace with the longest span")
    which.add_argument(
        "--trace", metavar="ID", type=trace_id_start, help="the trace with this id, or its start"
    )
    parser.add_argument("--span", metavar="NAME", help="choose by the spans of this name; * is a wildcard")
    parser.add_argument(
        "--step", metavar="N", type=step_number, help="choose among the traces of this training step"
    )
    parser.add_argument("--errors", action="store_true", help="choose by the spans that failed alone")
    parser.add_argument("--attributes", action="store_true", help="print each span's attributes and events")
    parser.add_argument("--perfetto", metavar="FILE", type=Path, help="also write it for ui.perfetto.dev")


def run(args: argparse.Namespace) -> int:
    criteria = selection.Criteria(args.span, args.errors, args.step, args.slowest)
    if args.trace and criteria != selection.Criteria():
        raise CommandError("--trace names one trace; leave out --span, --step and --errors")
    chosen = None
    try:
        query = common.query_from(args)
        if args.trace:
            spans = with_id(query, args.trace)
        else:
            chosen, spans = _best(query, criteria)
        nodes = trace.tree(spans)
        if args.perfetto:
            common.write_file(args.perfetto, perfetto.render(nodes))
    except TraceError as error:
        raise CommandError(plain(str(error))) from None
    columns = shutil.get_terminal_size((100, 24)).columns
    unicode = "utf" in common.encoding().lower()
    common.print_lines(waterfall.render(nodes, columns, unicode=unicode, attributes=args.attributes))
    if chosen and args.slowest and sum(map(criteria.is_named, spans)) > 1:
        where = "" if chosen.rank is None else f", on rank {chosen.rank}"
        common.print_lines(
            ["", plain(f"The slowest {chosen.name} took {duration(chosen.longest_ms)}{where}.")]
        )
    return 0


def with_id(query: sources.Query, prefix: str) -> list[Span]:
    if len(prefix) == 32:
        query = dataclasses.replace(query, trace_id=prefix)
    if spans := selection.with_id(sources.read(query, common.warn), prefix):
        return spans
    raise TraceError(f"{query}: no trace {prefix}")


def _best(query: sources.Query, criteria: selection.Criteria) -> tuple[Span, list[Span]]:
    theirs, traced, serving = Counter[Process](), set[Process](), set[Process]()

    def tallied() -> Iterator[Span]:
        for span in sources.read(query, common.warn):
            theirs[span.process] += not span.ours
            if span.ours or span.is_server:
                (traced if span.ours else serving).add(span.process)
            yield span

    try:
        chosen, spans = selection.choose(tallied(), criteria)
    except selection.NoMatch as error:
        raise TraceError(f"{query}: {error}") from None
    theirs.subtract(span.process for span in spans if not span.ours)
    if others := sum(theirs[process] for process in theirs.keys() - (traced & serving)):
        common.warn(f"{query}: skipped {counted(others, 'span')} of other programs")
    return chosen, spans


def step_number(text: str) -> int:
    if match := re.fullmatch(r"#?(\d{1,18})", text.strip().replace(",", "")):
        return int(match[1])
    raise argparse.ArgumentTypeError(f"{text!r:.50} is not a step's number, such as 0 or 120")


def trace_id_start(text: str) -> str:
    if match := re.fullmatch(r"(?:0x)?([0-9a-f]{1,32})", text.strip().lower()):
        return match[1]
    raise argparse.ArgumentTypeError(f"{text!r} is not a trace id, which has up to 32 hexadecimal digits")
