"""`otel-gpu ui`, in a browser."""

import httpx
import pytest

from tests.analysis.samples import ended, request, span, write
from tests.analysis.serving import served
from tests.analysis.training import job, slow

HOSTILE = "\"'><img src=x onerror=alert(1)>&{{ 7 * 7 }}"


@pytest.fixture
def address(programs):
    return programs.launch("-m", "otel_gpu", "ui", "--port", "0").stdout.readline().split()[-1]


def test_the_page_follows_the_source_and_its_links_open_traces(address, programs, browser):
    def enter(label, text):
        browser.get_by_label(label, exact=True).fill(text)
        with browser.expect_navigation():
            browser.keyboard.press("Enter")

    def follow(text):
        with browser.expect_navigation():
            browser.get_by_text(text, exact=True).locator("visible=true").first.click()

    browser.set_default_timeout(120_000)
    browser.set_viewport_size({"width": 390, "height": 800})
    browser.goto(address)
    assert "No such file" in browser.inner_text("#problem")
    write(programs.folder / "a.jsonl", *job(slow(5, "dataloader"), ranks=6, run_id="first"))
    browser.wait_for_selector("[data-kind=straggler]")
    browser.locator(".finding summary").first.click()
    follow("Open on its own page")
    assert "rank 5" in browser.inner_text(".otel-gpu")
    enter("Step", "3")
    enter("Rank", "4")
    assert "rank 4" in browser.inner_text(".otel-gpu")
    trace_id = browser.inner_text(".about code")
    enter("Step", "99")
    assert browser.inner_text("#problem") == "no step 99; the steps go from 0 to 11"

    calls = served(start=10**7, fails=lambda number, _: ("KeyError", HOSTILE) if number == 7 else None)
    calls += [span(HOSTILE, 10**7, 5000), ended(start=10**7 + 20_000)]
    write(programs.folder / "b.jsonl", request(calls, service="serving", pid=9))
    follow("Back to the report")
    browser.locator("summary.row", has_text=HOSTILE).click()
    follow("Its slowest calls")
    assert browser.locator("td a").all_inner_texts() == [HOSTILE]
    follow("Back to the report")
    follow("The latest failures")
    follow("request")
    assert HOSTILE in browser.inner_text(".error") and not browser.locator("img").count()
    enter("Step", "3")  # which only the other run has
    assert "no span is a step" in browser.inner_text("#problem")
    enter("Trace id", trace_id[:20])
    assert browser.inner_text(".about code") == trace_id

    follow("Back to the report")
    with browser.expect_navigation():
        browser.get_by_label("Run").select_option("first")
    assert browser.locator("[data-kind=straggler]").count() == 1
    assert browser.evaluate("document.documentElement.scrollWidth") <= 390
    with browser.expect_navigation():
        browser.get_by_label("Time range").select_option("5m")
    assert "no spans as recent" in browser.inner_text("#problem")


def test_odd_requests_get_a_reason(address, programs):
    write(programs.folder / "a.jsonl", request([span("a")]))
    with httpx.Client(base_url=address, trust_env=False, timeout=120) as client:
        for path, reason in {
            "nowhere": "there is no page /nowhere",
            "trace?id=xyz": "is not a trace id",
            "trace?id=" + "f" * 32: "no trace fff",
            "step": "is not a step",
            "?run=other": "no run other",
        }.items():
            answer = client.get(path)
            assert answer.status_code == 404 and reason in answer.text
        assert client.post("").status_code == 405
        assert client.get("", headers={"Host": "other.invalid"}).status_code == 403
