"""Reading from the real Jaeger, and what the real Collector writes."""

import http.server
import json
import threading
import time
import urllib.parse
import urllib.request

import pytest

from otel_gpu._analysis.readers import sources
from tests.analysis.samples import EPOCH_NS, MIB, attributes, cli, report, request, rows, span, write
from tests.analysis.training import job, slow
from tests.support.backends import Collector, Jaeger, fetch, free_address, poll


def send(collector, requests):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for one in requests:
        headers = {"Content-Type": "application/json"}
        url = f"{collector.http_endpoint}/v1/traces"
        opener.open(urllib.request.Request(url, json.dumps(one).encode(), headers)).close()


@pytest.fixture
def sent(stack, tmp_path):
    """Sends requests to Jaeger as a service, and gives a file that holds the same."""

    def deliver(service, requests):
        entries = [one["resourceSpans"][0] for one in requests]
        for entry in entries:
            entry["resource"]["attributes"][0]["value"]["stringValue"] = service
        send(stack.collector, requests)
        stack.spans(service, sum(len(entry["scopeSpans"][0]["spans"]) for entry in entries))
        return write(tmp_path / f"{service}.jsonl", *requests)

    return deliver


def test_jaeger_gives_the_report_that_the_files_give_over_many_pages(stack, sent):
    path = sent("read-training", job(slow(2, "forward head"), steps=60, nccl=True))
    expected = report(path)
    assert [(one["rank"], one["span"]) for one in expected["stragglers"]] == [(2, "forward head")]
    assert report(stack.jaeger_url, "--service", "read-training") == expected
    assert report(f"{stack.jaeger_url}/search?limit=20&service=read-training", path) == expected


def test_traces_that_start_together_all_arrive(stack, sent):
    sent("read-burst", [request(span("a", start) for start in [0] * 150 + list(range(1200)))])
    assert rows(stack.jaeger_url + "/", "--service", "read-burst")["a"]["count"] == 1350


def test_a_jaeger_that_holds_few_traces_is_asked_for_few(tmp_path):
    with (
        Jaeger(tmp_path, JAEGER_MAX_TRACES="15") as jaeger,
        Collector(tmp_path, jaeger.otlp_address) as agent,
    ):
        spans = [span("a", start) for start in range(14)]
        send(agent, [request(spans)])
        poll(lambda: all(jaeger.trace(one["traceId"]) for one in spans), bool, timeout=30)
        assert rows(jaeger.url, "--service", "app")["a"]["count"] == 14


def test_since_leaves_out_older_traces(stack, sent):
    now = (time.time_ns() - EPOCH_NS) / 1e6
    sent("read-since", [request([span("old", now - 7_200_000), span("new", now - 60_000)])])
    assert list(rows(stack.jaeger_url, "--service", "read-since", "--since", "1h")) == ["new"]


def test_one_trace_looks_the_same_by_id_by_link_and_as_either_download(stack, sent, tmp_path):
    root = span("request", 0, 30, gpu=12.5, peak=MIB, rank=1, more={"gpu.queue_ms": 2.0})
    child = span("decode", 2, 5.25, parent=root, status={"code": 2})
    timeline = span("decode [cuda:0]", 9, 9, parent=child, more={"otel_gpu.timeline": True})
    path = sent("read-one", [request([root, child, timeline])])
    trace_id = root["traceId"]
    (tmp_path / "ui.json").write_bytes(fetch(f"{stack.jaeger_url}/api/traces/{trace_id}"))
    (tmp_path / "v3.json").write_bytes(fetch(f"{stack.jaeger_url}/api/v3/traces/{trace_id}"))
    expected = cli("show", path)
    assert "└─ decode [error]" in expected.out
    for words in (
        [stack.jaeger_url, "--trace", trace_id],
        [stack.jaeger_url, "--service", "read-one"],
        [f"{stack.jaeger_url}/trace/{trace_id}?uiFind=decode"],
        [tmp_path / "ui.json", "--service", "read-one"],
        [tmp_path / "v3.json"],
    ):
        assert cli("show", *words) == expected
    assert report(tmp_path / "ui.json", tmp_path / "v3.json", path) == report(path)


def test_the_page_links_to_the_jaeger_that_was_read(stack, sent, tmp_path):
    event = {"name": "exception", "attributes": attributes({"exception.message": "no batch"})}
    event["timeUnixNano"] = str(EPOCH_NS)
    failed = span("load", status={"code": 2, "message": "ValueError: no batch"}, events=[event], kind=2)
    path = sent("read-link", [request([failed])])
    report(f"{stack.jaeger_url}/search?service=read-link", "--html", tmp_path / "a.html")
    link = f"{stack.jaeger_url}/trace/{failed['traceId']}"
    assert f'href="{link}?uiFind={failed["spanId"]}"' in (tmp_path / "a.html").read_text(encoding="utf-8")
    (tmp_path / "ui.json").write_bytes(fetch(link.replace("/trace/", "/api/traces/")))
    for source in (link, tmp_path / "ui.json", path):
        (found,) = sources.read(sources.Query([str(source)]), pytest.fail)
        assert (found.kind, found.message) == (2, "no batch")
        assert found.events == (("exception", {"exception.message": "no batch"}),)


def test_a_search_has_the_newer_names_beside_the_older():
    asked = []

    class Empty(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query)))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"services": ["app"]}' if len(asked) == 1 else b"{}")

    with http.server.HTTPServer(("127.0.0.1", 0), Empty) as server:
        thread = threading.Thread(target=lambda: [server.handle_request() for _ in range(2)])
        thread.start()
        assert "no spans" in cli("report", f"http://127.0.0.1:{server.server_port}", "--service", "app").err
        thread.join()
    newer = [
        asked[1][f"query.{key}"] for key in ("serviceName", "startTimeMin", "startTimeMax", "searchDepth")
    ]
    older = ("service_name", "start_time_min", "start_time_max", "num_traces")
    assert newer == [asked[1][f"query.{key}"] for key in older]


def test_a_search_that_finds_nothing_says_what_jaeger_has(stack, sent):
    sent("read-known", [request([span("a")])])
    for words, cause in [([], "name a service with --service"), (["--service", "x"], "no service 'x'")]:
        status, _, err = cli("report", stack.jaeger_url, *words)
        assert status == 2
        assert cause in err
        assert "read-known" in err
    assert "no spans" in cli("show", stack.jaeger_url, "--trace", "f" * 32).err


def test_an_address_that_is_not_jaeger_is_an_error(stack):
    nobody = f"http://{free_address()}"
    assert f"{nobody}: cannot connect" in cli("report", nobody, "--service", "a").err
    for url in (stack.http_endpoint, stack.grpc_endpoint):
        assert f"{url}: no answer from Jaeger's v3 API" in cli("report", url, "--service", "a").err
    status, _, err = cli("report", nobody.replace("//", "//me:secret@"))
    assert (status, "secret" in err) == (2, False)


def test_an_answer_that_breaks_off_is_an_error_not_a_smaller_report():
    class BreaksOff(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"result": request([span("a"), span("a")])}).encode()[:-50])

    with http.server.HTTPServer(("127.0.0.1", 0), BreaksOff) as server:
        thread = threading.Thread(target=server.handle_request)
        thread.start()
        status, _, err = cli("report", f"http://127.0.0.1:{server.server_port}/trace/ab")
        thread.join()
    assert status == 2
    assert "Jaeger's answer is incomplete" in err


def test_the_collectors_files_give_the_same_report(stack, tmp_path):
    exporters = {
        f"file/{form}{packing}": {
            "path": str(tmp_path / f"{form}{packing}"),
            "format": form,
            "compression": packing,
        }
        for form in ("json", "proto")
        for packing in ("", "zstd")
    }
    overlay = {"exporters": exporters, "service": {"pipelines": {"traces": {"exporters": list(exporters)}}}}
    (tmp_path / "files.yaml").write_text(json.dumps(overlay))
    requests = job(slow(1, "backward"), nccl=True)
    with Collector(tmp_path, stack.jaeger.otlp_address, tmp_path / "files.yaml") as collector:
        send(collector, requests)
        collector.stop()
    expected = report(write(tmp_path / "sent.jsonl", *requests))
    assert [report(one["path"]) == expected for one in exporters.values()] == [True] * 4
