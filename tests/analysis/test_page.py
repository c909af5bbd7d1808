import contextlib
import dataclasses
import io
import itertools
import math
import re
import sys

import pytest
from PIL import Image

from otel_gpu._analysis import report
from otel_gpu._analysis.readers.sources import Query
from otel_gpu._analysis.renderers import page as renderer
from otel_gpu._analysis.renderers import terminal
from otel_gpu._analysis.results import (
    Curve,
    Curves,
    Finding,
    RankMap,
    RankTimes,
    Section,
    Shares,
    Table,
    Text,
)
from otel_gpu._analysis.spool import Spool
from tests.analysis.samples import MIB, cli, ended, lines, request, span, write
from tests.analysis.serving import generation, served
from tests.analysis.training import job, slow

WIDE, NARROW = {"width": 1100, "height": 800}, {"width": 390, "height": 800}
HOSTILE = "\"'><img src=x onerror=alert(1)></td><script>alert(1)</script>{{ 7 * 7 }}"


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a.html, and checks that the page asks for nothing and logs nothing."""
    events = []

    def note(event):
        events.append(getattr(event, "url", event))

    def open_page():
        browser.goto((tmp_path / "a.html").as_uri())
        return browser

    browser.set_viewport_size(WIDE)
    browser.emulate_media(color_scheme="light")
    for kind in ("request", "console", "dialog"):
        browser.on(kind, note)
    yield open_page
    for kind in ("request", "console", "dialog"):
        browser.remove_listener(kind, note)
    assert set(events) == {(tmp_path / "a.html").as_uri()}


@pytest.fixture
def opened(visit, tmp_path):
    """The page that the command writes for some requests."""

    def open_report(requests, *words):
        result = cli("report", write(tmp_path / "a.jsonl", *requests), "--html", tmp_path / "a.html", *words)
        assert result.status in (0, 1), result.err
        return visit()

    return open_report


@pytest.fixture
def drawn(visit, tmp_path):
    """The page of a report with given blocks and findings, whatever the analyses would say."""

    def open_report(*blocks, spans=None, findings=()):
        path = write(tmp_path / "a.jsonl", request(spans or [span("a")]))
        with contextlib.closing(Spool()) as spool:
            built = report.build(Query([str(path)]), pytest.fail, spool.add)
            sections = [Section("given", "Given", blocks)]
            built = dataclasses.replace(built, sections=sections, findings=list(findings))
            (tmp_path / "a.html").write_text(renderer.render(built, "title", spool), encoding="utf-8")
        return visit()

    return open_report


def test_the_charts_are_drawn_to_scale(opened):
    page = opened([request([span("a", 0, 1, gpu=100.0, peak=4 * MIB), span("b", 0, 10, peak=MIB)])])

    def centre(locator):
        box = locator.bounding_box()
        return box["x"] + box["width"] / 2

    ticks = {tick.inner_text(): centre(tick) for tick in page.locator(".ticks span").all()}
    dots = [centre(dot) for dot in page.locator("#times .dot").all()]
    assert dots == pytest.approx([ticks["1 ms"], ticks["100 ms"], ticks["10 ms"]], abs=1.5)
    a, b = (bar.bounding_box()["width"] for bar in page.locator("#memory .bar").all())
    assert a == pytest.approx(4 * b, abs=1)
    cells = page.locator("#spans tbody tr").first.inner_text().split("\t")
    assert list(dict.fromkeys(cells)) == ["a", "1", "1.00 ms", "100 ms", "4.00 MiB"]


def test_shares_are_a_bar_and_curves_follow_their_values(drawn):
    loss = Curve("loss", "plain", [(0, 4.0), (1, 2.0), (2, math.nan), (4, 3.0)])
    time = Curve("iteration", "ms", [(10, 100.0), (15, 400.0), (20, 100.0)])
    odd = [Curve("none", "ms", []), Curve("one", "bytes", [(3, 0)]), Curve("inf", "plain", [(0, math.inf)])]
    page = drawn(Shares({"data": 0.25, "gc": 0, "compute": 0.75}), Curves([time, loss, *odd]))
    data, compute = (part.bounding_box()["width"] for part in page.locator(".shares span").all())
    assert compute == pytest.approx(3 * data, abs=1)
    assert page.inner_text(".legend").split() == ["data", "25%", "compute", "75%"]
    figures = page.locator("figure").all()
    assert len(figures) == 4
    assert figures[0].locator("path").get_attribute("d") == "M0.0 75.0 50.0 0.0 100.0 75.0 h0"
    assert figures[0].inner_text().split("\n") == [
        "iteration highest at step 15",
        "400 ms",
        "0",
        "step 10",
        "20",
    ]
    assert "not finite at step 2" in figures[1].inner_text()
    assert [path.get_attribute("class") for path in figures[1].locator("path").all()] == [
        "broken",
        None,
        "alone",
    ]


def test_a_findings_waterfall_shows_its_culprit_among_many_ranks(drawn):
    root = span("step", 0, 300, rank=0)
    spans = [root]
    for rank in range(200):
        step = span("step", 0, 300, parent=root, rank=rank) if rank else root
        spans += [step, span("load", 0, 250 if rank == 137 else 5, parent=step, rank=rank)]
    finding = Finding("straggler", "Rank 137 is late.", "Look.", root["traceId"], [137], "load", 4)
    page = drawn(spans=spans, findings=[finding])
    assert not page.is_visible("#findings .span")
    page.get_by_text("Open the trace").click()
    assert f"Trace {root['traceId']} · 4 of 400 spans" in page.inner_text("#findings .about")
    assert page.inner_text("#findings .marked").split("\n") == ["load rank 137", "250 ms"]
    whole, late = (page.locator(f"#findings {row} i").first.bounding_box() for row in (".span", ".marked"))
    assert late["width"] == pytest.approx(whole["width"] * 250 / 300, abs=1)


def test_every_kind_of_block_keeps_text_as_text(drawn):
    blocks = [Text([HOSTILE]), Table([[HOSTILE] * 2] * 2), Shares({HOSTILE: 1})]
    blocks += [
        Curves([Curve(HOSTILE, "plain", [(0, 1)])]),
        RankMap([RankTimes(HOSTILE, False, {0: 1, 1: 2})]),
    ]
    status = {"code": 2, "message": HOSTILE}
    failed = span(HOSTILE, status=status, more={"error.type": HOSTILE, "gpu.unmeasured": HOSTILE})
    page = drawn(
        *blocks, spans=[failed], findings=[Finding("nonfinite", HOSTILE, f"`{HOSTILE}`", failed["traceId"])]
    )
    page.click("#findings summary")
    assert page.locator("img, script").count() == 0
    for place in (
        ".summary",
        ".finding code",
        ".error",
        "#given p",
        "#given td",
        ".legend",
        "figcaption",
        ".heat",
    ):
        assert HOSTILE in page.inner_text(place)


def test_names_stay_text(opened, tmp_path):
    baseline = write(tmp_path / "old.jsonl", request([span(HOSTILE, gpu=1.0)], service=HOSTILE))
    calls = [span(HOSTILE, gpu=2.0, peak=MIB, rank=rank) for rank in (0, 1)]
    words = ["--service", HOSTILE, "--baseline", baseline]
    page = opened([request(calls, service=HOSTILE)], *words, "--max-regression", "5")
    assert page.locator("img, script").count() == 0
    for place in ("h1", "#spans td", "#changes .worse td", "#times .name", "#memory .name"):
        assert page.locator(place).first.inner_text() == HOSTILE


def test_a_run_with_nothing_timed_still_has_a_page(opened):
    page = opened([request([span("hung", more={"otel_gpu.unfinished": True})])])
    assert "counted but not timed: hung (1)" in page.inner_text("body")


@pytest.mark.parametrize(("ranks", "straggler"), [(4, 2), (1024, 613)])
def test_only_the_culprits_work_is_hot_and_the_others_wait(opened, ranks, straggler):
    page = opened(job(slow(straggler, "dataloader"), ranks=ranks, steps=7, noise_ms=0, sampled=bool))
    assert f"Rank {straggler} holds the others up by 200 ms" in page.inner_text("#findings")
    cells = page.eval_on_selector_all(
        ".heat .cell",
        """cells => cells.map(cell => {
            const style = getComputedStyle(cell);
            return {title: cell.title, width: cell.offsetWidth,
                    hot: !style.backgroundColor.endsWith(", 0)"), hatched: /, 0\\.[1-9]/.test(style.backgroundImage)};
        })""",
    )
    culprit = f"rank {straggler}: "
    assert [cell["title"] for cell in cells if cell["hot"]] == [culprit + "203 ms"]
    waiting = [cell for cell in cells if cell["hatched"]]
    assert len(waiting) == min(ranks, 64) - 1 and not any(culprit in cell["title"] for cell in waiting)
    mark, hot = (
        page.locator(one).first.bounding_box()
        for one in (".heat .heading :text('▼')", f".cell[title^='{culprit}']")
    )
    assert hot["x"] < mark["x"] + mark["width"] / 2 < hot["x"] + hot["width"]
    assert page.inner_text(".heat .heading .culprit").endswith(str(straggler))
    assert min(cell["width"] for cell in cells) >= 8
    assert page.evaluate("document.documentElement.scrollWidth") == 1100


def test_many_culprits_hide_no_colour_and_a_phone_can_read_the_values(drawn):
    slow_half = RankTimes("backward", False, {rank: 100 + 60 * (rank >= 32) for rank in range(64)})
    block = RankMap([slow_half, RankTimes("load", False, dict.fromkeys(range(64), 5))], range(32, 64))
    page = drawn(block)
    page.set_viewport_size(NARROW)

    def redness(row):
        """Of each cell's middle, as it is painted."""
        picture = Image.open(io.BytesIO(page.locator(".heat summary .cells").nth(row).screenshot())).convert(
            "RGB"
        )
        pixels = (picture.getpixel(((at + 0.5) * picture.width / 64, picture.height / 2)) for at in range(64))
        return [red - blue > 30 for red, _, blue in pixels]

    assert (redness(0), redness(1)) == ([False] * 32 + [True] * 32, [False] * 64)
    assert "median 130 ms" in page.inner_text(".heat summary")
    assert "130 ms" in list(terminal._block(block))[1]
    page.click(".heat summary")
    assert page.get_by_text("rank 63: 160 ms").is_visible()
    labels = [one.bounding_box() for one in page.locator(".heading:not(.marks) b").all()]
    assert all(a["x"] + a["width"] < b["x"] for a, b in itertools.pairwise(labels))


def test_one_failure_has_its_message_and_trace_and_the_page_is_not_green(opened):
    status, more = {"code": 2, "message": "no such adapter"}, {"error.type": "KeyError"}
    failed = span("request", 0, 1, status=status, more=more)
    calls = [failed, span("lookup", parent=failed, status=status, more=more), ended()]
    page = opened([request(calls + [span("request", 100 * n, 20) for n in range(1, 30)])])
    assert page.inner_text("#failures summary").startswith(
        "1 call of lookup failed: KeyError: no such adapter"
    )
    assert page.locator("#failures summary").count() == 1 and page.is_visible(".finding.none.unknown")
    page.click("#failures summary")
    assert page.inner_text("#failures code") == failed["traceId"]


def test_a_failed_gate_leads_the_page(opened, tmp_path):
    baseline = write(tmp_path / "old.jsonl", request([span("a", 0, 10), ended()]))
    page = opened([request([span("a", 0, 30), ended()])], "--baseline", baseline, "--max-regression", 10)
    assert page.inner_text("#gate.failed") == "The gate: 1 regression past 10%."
    assert page.inner_text("#findings").startswith("a is worse than in the baseline")


def test_a_waterfall_shares_its_rows_among_the_ranks_and_shows_what_it_leaves_out(drawn):
    root = span("step", 0, 1000, rank=0)
    spans = [root, other := span("step", 0, 1000, parent=root, rank=1)]
    spans += [span("layer", 10 * n, 10, parent=root, rank=0) for n in range(100)]
    spans += [span("small", 2 * n, 2, parent=other, rank=1) for n in range(500)]
    page = drawn(spans=spans, findings=[Finding("straggler", "Late.", "Look.", root["traceId"], [0], "step")])
    page.click("#findings summary")
    counts = [page.locator("#findings .span", has_text=name).count() for name in ("layer", "small")]
    assert counts == [29, 29]
    rows = page.locator("#findings .left-out")
    assert rows.all_inner_texts() == ["71 spans not drawn", "471 spans not drawn"]
    bar, track = (rows.last.locator(part).bounding_box() for part in ("i", ".track"))
    assert bar["width"] / track["width"] == pytest.approx(471 / 500, abs=0.01)


@pytest.mark.parametrize("size", [WIDE, NARROW])
def test_long_names_stay_apart_and_a_message_that_is_cut_says_so(opened, size):
    names = [f"forward {'model.language_model.' * 4}layers.{n}.self_attn" for n in (11, 12)]
    root = span(names[0], 0, 9, peak=MIB, status={"code": 2, "message": f"begin {'x' * 5000} end"})
    page = opened([request([root, span(names[1], 1, 5, parent=root, peak=MIB)])])
    page.set_viewport_size(size)
    page.eval_on_selector_all("details", "all => all.forEach(one => one.open = true)")
    shown = page.eval_on_selector_all(
        ".name, .span > :first-child",
        "all => all.map(one => [one.innerText, one.scrollWidth > one.clientWidth])",
    )
    assert {text.removesuffix(" [error]") for text, _ in shown} == {*names, "span"}
    assert not any(is_clipped for _, is_clipped in shown)
    for place in (".error", "#failures summary"):
        assert re.search("begin x+…x+ end", page.inner_text(place))


def test_a_services_page_opens_with_its_traffic_and_draws_it_over_time(opened):
    page = opened(
        [request(served(generation, workers=64, fails=lambda n, rng: n == 9 and ("KeyError", "a")))]
    )
    assert page.inner_text(".opening").startswith("request: 300 calls")
    titles = [
        title.removeprefix("request: ") for title in page.locator("#requests figcaption b").all_inner_texts()
    ]
    spreads = [f"{name} {part}" for name in ("latency", "first token") for part in ("p50", "p95")]
    assert titles == ["requests a second", "errors a second", *spreads, "tokens a second"]
    assert page.inner_text("#requests .steps").startswith("22:13:20 UTC")


def test_a_rank_that_any_finding_names_is_marked(drawn):
    finding = Finding("silent_rank", "Rank 1 went silent.", "Look.", "", [1])
    page = drawn(RankMap([RankTimes("forward", False, {0: 5, 1: 5})]), findings=[finding])
    assert page.inner_text(".heading .culprit") == "▼ rank 1"


def test_a_healthy_run_has_no_finding_and_no_culprit(opened):
    ends = [request([ended(rank)], host=f"node{rank}", pid=rank + 100) for rank in range(4)]
    page = opened([*job(lambda step, rank, place: 40 * (place == "backward"), steps=30), *ends])
    assert page.inner_text("#findings") == "No findings."
    assert page.locator(".culprit").count() == 0
    assert "compute" in page.inner_text("#budget .legend") and page.is_visible("#budget figure svg")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_phone_shows_findings_and_changes_without_scrolling_sideways(opened, tmp_path, scheme):
    baseline = write(tmp_path / "last week.jsonl", *job(nccl=True))
    long_name = request([span("a_very.long_name" * 9, rank=0, gpu=1.0, peak=MIB)])
    page = opened([*job(slow(1, "backward"), nccl=True), long_name], "--baseline", baseline)
    page.set_viewport_size(NARROW)
    page.emulate_media(color_scheme=scheme)
    page.eval_on_selector_all("details", "all => all.forEach(one => one.open = true)")
    assert f"The baseline is {baseline}." in page.inner_text("#changes")
    assert page.locator("#findings").bounding_box()["y"] < 200 and page.is_visible("#changes .worse td")
    outside = page.eval_on_selector_all(
        "#findings *, td, .cell, figure",
        "all => all.filter(one => one.getBoundingClientRect().right > 390).map(one => one.outerHTML)",
    )
    assert (outside, page.evaluate("document.documentElement.scrollWidth")) == ([], 390)
    ink, paper = page.evaluate("""["color", "backgroundColor"].map(
        key => Math.max(...getComputedStyle(document.body)[key].match(/\\d+/g)))""")
    assert (ink - paper if scheme == "dark" else paper - ink) > 180


def test_an_outlier_opens_in_place_from_a_pipe_and_links_to_jaeger(visit, tmp_path, monkeypatch):
    spans = [span("load model", 0, 9000)]
    for number in range(600):
        spans.append(root := span("request", 10_000 + 500 * number, 450 if number == 123 else 50))
        for kind, ms in (("Decoder", 400 if number == 123 else 5), ("Encoder", 410 if number == 123 else 20)):
            spans.append(
                span("forward", 10_000 + 500 * number, ms, parent=root, more={"torch.module.class": kind})
            )
    outlier = spans[2 + 3 * 123]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines(request(spans)).encode())))
    assert (
        cli("report", "-", "--html", tmp_path / "a.html", "--jaeger-url", "https://jaeger.invalid/ui/").status
        == 0
    )
    row = visit().locator("#times details", has_text="forward (Decoder)")
    assert not row.locator(".otel-gpu").is_visible()
    row.get_by_text("slowest 400 ms").click()
    assert row.locator(".marked").inner_text().split("\n") == ["forward", "400 ms"]
    assert row.locator("code").inner_text() == outlier["traceId"]
    link = row.get_by_role("link", name="Open in Jaeger").get_attribute("href")
    assert link == f"https://jaeger.invalid/ui/trace/{outlier['traceId']}?uiFind={outlier['spanId']}"


def test_hosts_with_wrong_clocks_share_a_waterfall(opened):
    page = opened(job(slow(2, "dataloader")))
    page.click("#findings summary")
    bar, track = (page.locator(f"#findings .marked {part}").bounding_box() for part in ("i", ".track"))
    assert bar["width"] > 0.7 * track["width"]
    assert "clocks disagree" in page.inner_text("#findings")


def test_a_findings_trace_is_drawn_on_whichever_rank_it_is(drawn):
    spans = [span("serve", rank=rank) for rank in range(8)]
    page = drawn(
        spans=spans, findings=[Finding("slow_calls", "Slow.", "Look.", spans[6]["traceId"], span="serve")]
    )
    assert "serve rank 6" in page.text_content("#findings .marked")


def test_a_finding_with_no_culprit_is_drawn_on_the_ranks_that_differ_most(drawn):
    spans = [span("backward", 0, ms, trace="1" * 32, rank=at) for at, ms in enumerate((5, 6, 7, 2, 9))]
    page = drawn(
        spans=spans, findings=[Finding("uneven_work", "Uneven.", "Look.", "1" * 32, span="backward")]
    )
    assert "ranks 1, 3 and 4" in page.text_content("#findings .about")
    assert "backward rank 4" in page.text_content("#findings .marked")


def test_the_page_does_not_grow_with_the_input(tmp_path):
    def size(count):
        root = span("root", 0, 10 * count)
        spans = [span(f"name {number:05}" * 20, 10 * number, 5, parent=root) for number in range(count)]
        cli("report", write(tmp_path / "a.jsonl", request([root, *spans])), "--html", tmp_path / "a.html")
        return (tmp_path / "a.html").stat().st_size

    assert size(3000) < min(1.02 * size(400), 4_000_000)


def test_a_jaeger_address_must_be_one_and_needs_the_page(tmp_path):
    path = write(tmp_path / "a.jsonl", request([span("a")]))
    assert (
        "is not an address" in cli("report", path, "--html", "a", "--jaeger-url", "javascript:alert(1)").err
    )
    assert "needs --html" in cli("report", path, "--jaeger-url", "http://jaeger.invalid").err
