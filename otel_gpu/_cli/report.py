"""`otel-gpu report`: what is wrong with a run, statistics per span name, and a comparison with a baseline."""

from __future__ import annotations

import argparse
import dataclasses
import gc
import math
import re
import sys

from otel_gpu._analysis import baseline, report
from otel_gpu._analysis.model import TraceError
from otel_gpu._analysis.renderers import terminal
from otel_gpu._cli import CommandError, common
from otel_gpu._util.text import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source_arguments(parser)
    parser.add_argument(
        "--run", dest="run_id", metavar="ID", help="the run with this id, or its start (default: the latest)"
    )
    parser.add_argument("--last", metavar="N", type=_count, help="only the run's last N training steps")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    common.add_page_arguments(parser)
    parser.add_argument(
        "--baseline",
        metavar="SOURCE",
        action="append",
        help="an earlier run to compare with; may be repeated",
    )
    parser.add_argument(
        "--max-regression",
        metavar="PERCENT",
        type=_percent,
        help="exit with status 1 if a time, a peak memory or the rate of errors exceeds the baseline's by more",
    )


def run(args: argparse.Namespace) -> int:
    if args.max_regression is not None and not args.baseline:
        raise CommandError("--max-regression needs --baseline")
    collecting = gc.isenabled()
    gc.disable()  # spans make no cycles, and looking for them takes a tenth of the time
    try:
        query = common.query_from(args)
        with common.page_writer(args, query) as page:
            result = report.build(query, common.warn, page.keep, args.run_id, last=args.last)
            if args.baseline:
                earlier = dataclasses.replace(query, sources=args.baseline, since_s=None)
                before = report.build(earlier, common.warn, pooled=len(args.baseline) > 1)
                result = result.against(before, args.max_regression)
            page.write(result)
    except TraceError as error:
        raise CommandError(plain(str(error))) from None
    finally:
        if collecting:
            gc.enable()
    common.print_lines([result.to_json()] if args.json else terminal.render(result))
    if result.comparison and result.comparison.regressions:
        if args.json:
            print(baseline.outcome(result.comparison), file=sys.stderr)
        return 1
    return 0


def _count(text: str) -> int:
    if not (match := re.fullmatch(r"0*([1-9]\d{0,17})", text.strip().replace(",", ""))):
        raise argparse.ArgumentTypeError(f"{text!r:.50} is not a number of steps, such as 100")
    return int(match[1])


def _percent(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 up, such as 10 or 2.5")
    return percent
