"""What `show` and `report` share on the command line: naming sources, and writing results."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from otel_gpu._analysis.model import Span, TraceError
from otel_gpu._analysis.phrases import listed
from otel_gpu._analysis.readers import jaeger
from otel_gpu._analysis.readers.sources import Query
from otel_gpu._analysis.spool import Spool
from otel_gpu._config import settings
from otel_gpu._util.text import plain

if TYPE_CHECKING:
    from otel_gpu._analysis.report import Report

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="a trace folder, a JSON file, - for standard input, or Jaeger's URL "
        "(default: OTEL_GPU_TRACE_DIR, else the folder of the spans that no Collector took)",
    )
    parser.add_argument("--service", metavar="NAME", help="read only this service; needed to search Jaeger")
    parser.add_argument(
        "--since", metavar="AGE", type=_age, help="read only this far back, such as 30m, 2h or 7d"
    )


def query_from(args: argparse.Namespace) -> Query:
    kept = settings.default_trace_dir()
    sources = args.sources or [settings.TRACE_DIR.text() or (str(kept) if kept.is_dir() else "")]
    if not all(sources):
        raise TraceError(
            f"no spans are kept in {kept}: name a trace folder, a file or Jaeger's URL, or set OTEL_GPU_TRACE_DIR"
        )
    return Query(sources, args.service, args.since)


def _age(text: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd])", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not an age such as 90s, 30m, 2h or 7d")
    return float(match[1]) * _SECONDS[match[2]]


def add_page_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write a page with charts and traces")
    parser.add_argument(
        "--jaeger-url",
        metavar="URL",
        type=_jaeger_address,
        help="link the page's traces to this Jaeger (default: the one that is a source)",
    )


def _jaeger_address(text: str) -> str:
    if not jaeger.is_url(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an address such as http://localhost:16686")
    try:
        return jaeger.parse_link(text).address
    except TraceError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


class PageWriter:
    """Writes `--html`, if it was given. `keep` must see every span of the run first."""

    def __init__(self, args: argparse.Namespace, query: Query, spool: Spool) -> None:
        self._args, self._query, self._spool = args, query, spool
        self.keep: Callable[[Span], None] | None = spool.add if args.html else None

    def write(self, report: Report) -> None:
        if not self._args.html:
            return
        from otel_gpu._analysis.renderers import page  # jinja2 is slow to import

        args, query = self._args, self._query
        served = (jaeger.parse_link(source).address for source in query.sources if jaeger.is_url(source))
        baseline = listed(args.baseline) if args.baseline else None
        address = args.jaeger_url or next(served, None)
        write_file(args.html, page.render(report, args.service or str(query), self._spool, baseline, address))


@contextlib.contextmanager
def page_writer(args: argparse.Namespace, query: Query) -> Iterator[PageWriter]:
    if args.jaeger_url and not args.html:
        raise TraceError("--jaeger-url needs --html")
    with contextlib.closing(Spool()) as spool:
        yield PageWriter(args, query, spool)


def warn(message: str) -> None:
    print(f"warning: {plain(message)}", file=sys.stderr)


def encoding() -> str:
    return getattr(sys.stdout, "encoding", None) or "utf-8"


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(line.encode(encoding(), "backslashreplace").decode(encoding()))


def write_file(path: Path, content: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    except OSError as error:
        raise TraceError(f"cannot write {path}: {error.strerror}") from None
    print(f"Wrote {plain(str(path))}", file=sys.stderr)
