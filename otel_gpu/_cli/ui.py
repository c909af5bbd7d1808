"""`otel-gpu ui`: the report's page, kept current, with links to whole traces."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import heapq
import threading
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from otel_gpu._analysis import excerpts, links, phrases, report, selection
from otel_gpu._analysis.model import Span, TraceError
from otel_gpu._analysis.readers.sources import Query
from otel_gpu._analysis.renderers import labels, markup, page
from otel_gpu._analysis.runs.history import Overview
from otel_gpu._analysis.spool import Spool
from otel_gpu._cli import server, show, watch
from otel_gpu._model import names
from otel_gpu._util.web import Request, Response

_CALLS, _ROWS, _RANKS = 50, 400, 4
_RANGES = {"5m": 300, "30m": 1800, "2h": 7200, "24h": 86_400, "7d": 604_800}
_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'self'; connect-src 'self'"
)
_lock = threading.Lock()  # a spool has one reader at a time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    watch.add_source_arguments(parser)
    parser.add_argument("--port", metavar="N", type=int, default=8710, help="0 for any (default: 8710)")
    parser.add_argument("--host", default="127.0.0.1", help="any address but loopback needs a token")


def run(args: argparse.Namespace) -> int:
    query = watch.query_from(args)
    server.serve(functools.partial(_answer, query), f"the report on {query}", args.port, args.host)
    return 0


def _answer(query: Query, request: Request) -> Response:
    if request.method not in ("GET", "HEAD"):
        return Response(405, headers={"Allow": "GET, HEAD"})
    if request.path == "/ui.js":
        return Response(200, markup.render("ui.js").encode(), {"Content-Type": "text/javascript"})
    query = dataclasses.replace(query, since_s=_RANGES.get(request.parameters.get("since", "")))
    kept = {key: value for key, value in request.parameters.items() if key in ("run", "since")}

    def link(path: str, **more: object) -> str:
        return f"/{path}?" + urlencode({key: one for key, one in (kept | more).items() if one is not None})

    values = {"link": link, "asked": request.parameters, "ranges": _RANGES, "path": request.path}
    try:
        with _lock:
            status, text = 200, _page(query, request.path, request.parameters, values)
    except (TraceError, selection.NoMatch, argparse.ArgumentTypeError) as error:
        status, text = 404, markup.render("ui-part.html", problem=str(error), **values)
    headers = {"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": _POLICY}
    return Response(status, text.encode(), headers)


@functools.lru_cache(maxsize=1)
def _report(query: Query, run_id: str | None) -> tuple[report.Report, Spool, list[str]]:
    spool, warnings = Spool(), list[str]()
    return report.build(query, warnings.append, spool.add, run_id), spool, warnings


def _page(query: Query, path: str, asked: dict[str, str], values: dict[str, Any]) -> str:
    """The report is read anew. The pages that it links to use its spans."""
    if path not in ("/", "/calls", "/step", "/trace"):
        raise TraceError(f"there is no page {path}")
    if path == "/":
        _report.cache_clear()
    found, spool, warnings = _report(query, asked.get("run"))
    if path == "/":
        title = query.service or str(query)
        return page.render(found, title, spool, template="ui.html", warnings=warnings, **values)
    own = (span for span in spool.spans_of(None) if not found.run or _is_of(span, found.run))
    if path == "/calls":
        wanted = selection.Criteria(asked.get("span"), "failed" in asked, slowest="failed" not in asked)
        calls = heapq.nlargest(_CALLS, filter(wanted.admits, own), key=wanted.score)
        return markup.render("ui-part.html", calls=calls, moment=phrases.moment, **values)
    if path == "/step":
        spans = selection.choose(own, selection.Criteria(step=show.step_number(asked.get("number", ""))))[1]
    else:
        prefix = show.trace_id_start(asked.get("id", ""))
        spans = list(links.with_batches(spool, [prefix])) or show.with_id(query, prefix)
    ranks = sorted({span.rank for span in spans if span.rank is not None})
    drawn = sorted(ranks, key=lambda rank: str(rank) != asked.get("rank"))[:_RANKS]
    [excerpt] = excerpts.gather(
        spans, [excerpts.Focus(spans[0].trace_id, None, drawn)], _ROWS, labels.ATTRIBUTES
    )
    return markup.render("ui-part.html", excerpt=excerpt, all_ranks=ranks, drawn=drawn, **values)


def _is_of(span: Span, run: Overview) -> bool:
    if (run_id := span.attributes.get(names.RUN_ID)) == run.id:
        return True
    ms = span.end / 1e6 - 1000 * datetime.fromisoformat(run.started).timestamp()
    return run_id is None and span.process.service == run.service and 0 <= ms <= run.length_ms + 1
