"""The page, as `otel-gpu profile serve` serves it."""

import dataclasses
import http.client
import json
import re
import signal

import httpx
import pytest

from otel_gpu import profiling
from tests.profiling.conftest import CHECKOUT, STEP
from tests.support.programs import ROOT

HOSTILE = "</script><img src=x onerror=alert(1)>\"'{{7*7}}"


@pytest.fixture
def served(sample):
    """A client with no token. It has the printed one as `token`."""
    words = ("profile", "serve", "--port=0", "--jaeger-url=https://jaeger.invalid")
    process = sample.programs.launch("-m", "otel_gpu", *words)
    url, token = (process.stdout.readline().split()[-1] for _ in range(2))
    assert url.startswith("http://127.0.0.1:")
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        client.token = token
        yield client
    process.send_signal(signal.SIGTERM)
    assert not sample.programs.finish(process, status=-signal.SIGTERM).err


def log_in(client):
    """Gives the key that the page's forms carry."""
    assert client.post("login", data={"token": client.token}).status_code == 303
    return re.search(r'name="key" value="(\w+)"', client.get("").text)[1]


def test_nothing_is_shown_or_done_without_the_token(served):
    views = ["", "sessions/3f9a1c2e", f"reports/{CHECKOUT}", f"reports/{CHECKOUT}/download"]
    wrong = [{}, {"Authorization": "Bearer"}, {"Authorization": "Bearer guess"}]
    answers = [served.get(view, headers=headers) for view in views for headers in wrong]
    answers += [served.post(action) for action in ("start", "stop", "clear", "login")]
    answers.append(served.post("login", data={"token": "gäst"}))
    assert {answer.status_code for answer in answers} == {401}
    assert not served.cookies and not any("checkout" in answer.text for answer in answers)
    assert len(profiling.sessions()) == 2
    log_in(served)
    assert {served.get(view).status_code for view in views} == {200}
    assert served.token not in str(dict(served.cookies))


def test_posts_from_elsewhere_are_refused(served):
    key = log_in(served)
    for headers in ({"Origin": "http://other.invalid"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert served.post("clear", data={"key": key}, headers=headers).status_code == 403
    assert served.post("clear").status_code == 403
    assert served.get("clear").status_code == 405
    assert served.post("start", data={"key": key, "name": "x" * 17_000}).status_code == 413
    assert len(profiling.sessions()) == 2
    own = {"Origin": str(served.base_url).rstrip("/")}
    assert served.post("clear", data={"key": key}, headers=own).status_code == 303
    assert profiling.sessions() == []
    away = served.post("login", data={"token": served.token, "next": "//other.invalid"})
    assert away.headers["location"] == "./"


def test_an_unknown_or_path_like_id_is_not_found(served):
    ids = ["00000000", "3f9a1c2e-00000000", "..", "../../format.json", "%2e%2e%2fcurrent", f"{CHECKOUT}.json"]
    paths = [f"/{kind}/{id}" for kind in ("reports", "sessions") for id in (*ids, f"{CHECKOUT}%0a", "%00")]
    for path in (*paths, f"/reports/{CHECKOUT}/timeline"):
        connection = http.client.HTTPConnection(
            served.base_url.host, served.base_url.port
        )  # sends it as it is
        connection.request("GET", path, headers={"Authorization": f"Bearer {served.token}"})
        assert connection.getresponse().status == 404, path
        connection.close()


def test_a_bad_form_comes_back_with_the_cause(served):
    form = {"key": log_in(served), "name": "kept"}
    answer = served.post("start", data=form | {"ranks": "first"})
    assert answer.status_code == 400 and "such as 0,8-15" in answer.text and 'value="kept"' in answer.text
    assert served.post("start", data=form | {"max_reports": "many"}).status_code == 400
    assert served.post("start", data=form | {"duration": "2 min", "span": "step"}).status_code == 303
    assert served.post("start", data=form).status_code == 409
    session = profiling.sessions()[0]
    assert (session.name, session.duration, session.spans, session.state) == (
        "kept",
        120,
        ("step",),
        "running",
    )


def test_sessions_and_reports_are_paged_newest_first(served, sample):
    first = profiling.report(CHECKOUT)
    for n in range(1, 61):
        later = dataclasses.replace(
            first, id=f"3f9a1c2e-{n:08x}", started=first.started + n, span=f"call {n}"
        )
        sample.folder.write_report(later, [], b"")
    for n in range(11):
        sample.command("start", f"session {n}")
        sample.command("stop")
    log_in(served)

    def listed(path, noun):
        return list(map(int, re.findall(rf">{noun} (\d+)</a>", served.get(path).text)))

    assert listed("", "session") == listed("?page=x", "session") == list(range(10, 0, -1))
    assert listed("?page=2", "session") == listed("?page=99", "session") == [0]
    assert listed("sessions/3f9a1c2e", "call") == list(range(60, 10, -1))
    assert listed("sessions/3f9a1c2e?page=2", "call") == list(range(10, 0, -1))
    assert 'href="3f9a1c2e?page=2"' in served.get("sessions/3f9a1c2e").text


def test_files_are_downloaded_as_they_are_and_outlive_their_table(served, sample):
    log_in(served)
    (sample.path / "sessions" / STEP[:8] / f"{STEP}.rows.json").write_text("[{")
    assert "is damaged" in served.get(f"reports/{STEP}").text
    answer = served.get(f"reports/{STEP}/download")
    assert answer.content == profiling.report(STEP).files["trace.json"].read_bytes()
    assert answer.headers["content-disposition"] == f'attachment; filename="{STEP}.trace.json"'


def test_jaegers_link_asks_for_the_token_once_and_names_stay_text(served, sample, browser):
    result = sample.run(f"""
        profiling.start({HOSTILE!r})
        slow_a.__code__ = slow_a.__code__.replace(co_name={HOSTILE!r})
        with otel_gpu.span({HOSTILE!r}):
            slow_a()
        """)
    (pattern,) = json.loads((ROOT / "collector/jaeger-ui.json").read_text())["linkPatterns"]
    link = pattern["url"].replace("http://127.0.0.1:8765/", str(served.base_url))
    link = link.replace("#{otel_gpu.profile.id}", result.spans[0]["attributes"][pattern["key"]])
    with browser.context.browser.new_page() as page:
        events = []
        page.on("dialog", events.append)
        page.on("pageerror", events.append)
        page.on("request", lambda request: request.url.endswith("/x") and events.append(request))
        page.route(
            "http://jaeger.invalid/", lambda route: route.fulfill(body=f'<html><a href="{link}">open</a>')
        )

        def follow():
            page.goto("http://jaeger.invalid/")
            page.get_by_role("link").click()
            page.wait_for_url(link)

        follow()
        page.get_by_label("Token").fill(served.token)
        page.keyboard.press("Enter")
        page.wait_for_selector("#rows")
        follow()
        assert page.inner_text("h1") == HOSTILE
        assert HOSTILE in page.inner_text("#rows")
        page.frame_locator("iframe").locator("canvas").first.wait_for()
        page.get_by_role("link", name="Profiling").click()
        assert page.locator("h2 a").first.inner_text() == HOSTILE
        assert not events and page.locator("img").count() == 0

        page.get_by_role("link", name="GET /checkout").click()
        orders = []
        for _ in range(2):
            page.get_by_role("button", name="Calls").click()
            orders.append(page.locator("#rows td:nth-child(4)").all_inner_texts())
        assert orders == [["look_up_price", "checkout"], ["checkout", "look_up_price"]]


def test_a_page_with_no_token_or_no_folder_says_so_and_the_service_still_starts():
    def get(app):
        with httpx.Client(transport=httpx.WSGITransport(app)) as client:
            return client.get("http://service.invalid/", headers={"Authorization": "Bearer secret"})

    locked, homeless = get(profiling.wsgi_app()), get(profiling.wsgi_app(token="secret"))
    assert locked.status_code == 403 and "OTEL_GPU_PROFILE_TOKEN" in locked.text
    assert homeless.status_code == 503 and "OTEL_GPU_PROFILE_DIR" in homeless.text
    with pytest.raises(ValueError, match="token must be a string that is not empty"):
        profiling.asgi_app(token=" ")


@pytest.fixture
def page(browser, served):
    """Logged in, at the first page."""
    errors = []
    browser.on("pageerror", listener := lambda error: errors.append(error))
    browser.set_viewport_size({"width": 1100, "height": 800})
    browser.goto(str(served.base_url))
    browser.get_by_label("Token").fill(served.token)
    browser.get_by_role("button", name="Open").click()
    yield browser
    browser.goto("about:blank")
    browser.remove_listener("pageerror", listener)
    assert not errors


def add_report(sample, session, number, **facts):
    ids = {"id": f"{session.id}-{number:08x}", "session_id": session.id, "started": session.started + number}
    sample.folder.write_report(dataclasses.replace(profiling.report(CHECKOUT), **ids | facts), [], b"")


@pytest.mark.parametrize("view", ["first page", "session's page", "clear", "start"])
def test_a_page_that_is_out_of_date_leaves_a_newer_session_running(page, sample, view):
    sample.command("start", "mine")
    if view == "start":
        sample.command("stop")
    page.reload()
    if view == "session's page":
        page.get_by_role("link", name="mine").click()
    page.route(
        "**/*", lambda route: route.abort() if route.request.resource_type == "fetch" else route.continue_()
    )
    page.get_by_text("can't be kept current").wait_for()
    sample.command("stop")
    sample.command("start", "theirs")
    if view == "clear":
        page.get_by_text("Clear…").click()
    page.get_by_role(
        "button", name={"clear": "Remove everything", "start": "Start"}.get(view, "Stop")
    ).click()
    refusal = "'theirs' is still running" if view == "start" else "out of date: 'theirs' has started since"
    assert refusal in page.get_by_role("alert").inner_text()
    page.unroute("**/*")
    add_report(sample, sample.session("theirs"), 1, span="just now")
    page.get_by_role("link", name="just now").wait_for()  # the page has fetched itself again
    assert page.get_by_role("button").count() == 0  # so a second click hits none
    assert sample.session("theirs").state == "running"
    page.get_by_role("link", name="Show theirs").click()
    page.get_by_role("button", name="Stop").click()
    assert sample.session("theirs").state == "stopped"


@pytest.mark.parametrize("view", ["first page", "session's page"])
def test_a_report_that_arrives_after_stop_shows_without_a_reload(page, sample, view):
    sample.command("start", "live")
    page.reload()
    if view == "session's page":
        page.get_by_role("link", name="live").click()
    page.get_by_role("button", name="Stop").click()
    for _ in range(3):
        page.wait_for_event("response", lambda response: response.request.resource_type == "fetch")
    add_report(sample, sample.session("live"), 1, span="a long call")
    page.get_by_role("link", name="a long call").wait_for()


def test_a_running_sessions_state_is_kept_current(page, sample):
    sample.command("start", "live")
    page.reload()
    add_report(sample, sample.session("live"), 1, span="just now")
    page.locator("#state", has_text="1 of 100 reports").wait_for()
    page.get_by_role("link", name="just now").wait_for()
    sample.command("stop")
    page.get_by_text("No session is running.").wait_for()
    assert page.locator("section h2").first.inner_text() == "live stopped"

    page.get_by_role("button", name="Start").click()
    page.get_by_role("button", name="Stop").wait_for()
    page.route("**/*", lambda route: route.abort())  # so that it sees both changes at once
    page.get_by_text("can't be kept current").wait_for()
    sample.command("stop")
    sample.command("start", "theirs")
    page.unroute("**/*")
    page.get_by_text("Another session is running.").wait_for()
    assert page.get_by_role("button", name="Stop").count() == 0


def test_a_sessions_own_page_follows_it_and_stops_it(page, sample):
    sample.command("start", "live")
    page.reload()
    page.get_by_role("link", name="live").click()
    address = page.url
    page.get_by_label("Name or path").fill("half typed")
    add_report(sample, sample.session("live"), 1, span="just now")
    page.get_by_role("link", name="just now").wait_for()
    assert page.get_by_label("Name or path").input_value() == "half typed"
    page.get_by_role("button", name="Stop").click()
    assert (page.url, page.inner_text("h1")) == (address, "live stopped")
    assert page.get_by_role("button", name="Stop").count() == 0


def test_the_slow_and_the_failed_are_found_among_health_checks(page, sample):
    sample.command("start", "busy")
    sample.command("stop")
    session = sample.session("busy")
    for number, (ms, error) in enumerate([(900.0, None), (2500.0, "KeyError"), (1200.0, None)]):
        add_report(sample, session, number, span="POST /Generate", duration_ms=ms, error=error)
    for number in range(3, 63):
        add_report(sample, session, number, span="GET /health", path="/health", duration_ms=1.0)
    page.reload()

    def durations():
        return page.locator("td.number").all_inner_texts()

    page.get_by_role("link", name="Slowest first").click()
    assert durations()[:4] == ["2.50 s", "1.20 s", "900 ms", "1.00 ms"]
    assert page.locator(".failed").all_inner_texts() == ["failed: KeyError"]
    page.get_by_role("link", name="Faster").click()
    assert durations() == ["1.00 ms"] * 13
    page.get_by_label("Name or path").fill("generate")
    page.keyboard.press("Enter")
    page.wait_for_url("**name=generate*")
    assert durations() == ["2.50 s", "1.20 s", "900 ms"]
    page.get_by_role("link", name="Time").click()
    assert durations() == ["1.20 s", "2.50 s", "900 ms"]
    page.get_by_label("Only failed").check()
    page.get_by_role("button", name="Filter").click()
    assert durations() == ["2.50 s"]
    page.set_viewport_size({"width": 390, "height": 800})
    box = page.locator("td.number").bounding_box()
    assert box["x"] + box["width"] <= 390 == page.evaluate("document.documentElement.scrollWidth")
    page.get_by_label("Name or path").fill("nothing")
    page.get_by_role("button", name="Filter").click()
    assert "has GET /health (60), POST /Generate (3)." in page.inner_text("#reports")
    listed = sample.command("show", session.id, "--sort", "duration")
    assert re.search(r"duration +rank +span\n.* 2\.50 s .* POST /Generate \[failed: KeyError\]", listed)


def test_a_filter_that_matches_nothing_says_what_was_seen(page, sample):
    sample.run("""
        for name, choice in [("misspelt", {"span": "genrate"}), ("elsewhere", {"ranks": 5})]:
            profiling.start(name, **choice)
            with otel_gpu.span("generate"), otel_gpu.span("decode"):
                pass
            profiling.stop()
        """)
    page.reload()
    notes = [
        "No span has run on ranks 5. The ranks that were seen: 0.",
        "No span is named genrate. The names that were seen: decode, generate.",
    ]
    assert page.locator(".note").all_inner_texts()[:2] == notes
    assert notes[1] in sample.command("list")


def test_a_duration_is_refused_as_it_was_typed(page, sample):
    page.get_by_label("Duration").fill("8d")
    page.get_by_role("button", name="Start").click()
    assert page.get_by_role("alert").inner_text().endswith("at most 7 days, not '8d'.")
    assert "not '8d'" in sample.command("start", "--duration", "8d", status=2)
