"""Secrets and users' queries stay in the process."""

import pickle

import pytest

import otel_gpu
from otel_gpu._config import secrets, standard
from otel_gpu._export import queries
from tests.support.programs import one

FRAMEWORK = """
    from opentelemetry import trace
    {setup}
    url = "https://me:hunter2@host/predict?key=hunter2"
    attributes = {{"url.query": "key=hunter2", "url.full": url, "url.path": "/predict"}}
    with trace.get_tracer("framework").start_as_current_span("GET /predict?key=hunter2", attributes=attributes) as span:
        span.record_exception(ValueError("no answer from " + url))
        span.set_status(trace.StatusCode.ERROR, url)
"""


def test_under_run_no_exporter_gets_a_query(programs, receiver):
    settings = receiver.settings("http/protobuf") | {"OTEL_GPU_TRACE_DIR": programs.folder}
    script = programs.write(FRAMEWORK.format(setup=""))
    result = programs.command("run", script, **settings, OTEL_TRACES_EXPORTER="otlp,console")
    (file,) = programs.folder.glob("*.jsonl")
    for output in (file.read_text(), result.out, str(receiver.spans)):
        assert "https://host/predict" in output and "hunter2" not in output
    kept = one(result.spans, "GET /predict")["attributes"]
    assert kept == {"url.full": "https://host/predict", "url.path": "/predict"}


@pytest.mark.parametrize("end", ["fetch()", "sys.exit('no https://me:hunter2@host/a?key=hunter2')"])
def test_no_failure_of_ours_holds_a_urls_secrets(programs, end):
    code = f"""
        @otel_gpu.span(device="cpu")
        def fetch():
            raise OSError("no https://me:hunter2@host/a?key=hunter2")

        otel_gpu.configure()
        {end}
    """
    programs.run(code, status=1, OTEL_GPU_TRACE_DIR=programs.folder)
    written = "".join(file.read_text() for file in programs.folder.glob("*.jsonl"))
    assert "no https://host/a" in written and "hunter2" not in written


def test_after_configure_another_librarys_spans_go_as_they_are(programs):
    (span,) = programs.run(FRAMEWORK.format(setup="otel_gpu.configure()")).spans
    assert span["attributes"]["url.query"] == "key=hunter2"


@pytest.mark.parametrize(
    ("key", "value", "left"),
    [
        ("http.target", "/my file?prompt=two words\nand a line", "/my file"),
        ("http.url", "http://host:80?to=a@b", "http://host:80"),
        ("http.request.header.referer", ("https://a/b?c#d",), ("https://a/b",)),
        ("http.query_string", "a=b", None),
        ("exception.message", "404 for 'http://h/a?b=c d'\nTry again", "404 for 'http://h/a\nTry again"),
        ("db.query.text", "SELECT a/b FROM t WHERE c = ?", "SELECT a/b FROM t WHERE c = ?"),
        ("message", "url: /a?b=c (Caused by Timeout)", "url: /a (Caused by Timeout)"),
        ("message", "Is it in /tmp? See https://h/a#b", "Is it in /tmp? See https://h/a#b"),
        ("question", "this and/or that?", "this and/or that?"),
    ],
)
def test_a_query_goes_and_other_text_stays(key, value, left):
    assert queries.remove({key: value}).get(key) == left


@pytest.mark.parametrize(
    ("name", "value", "left"),
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "https://me:hunter2@host:1/in?key=hunter2", "https://host:1/in"),
        ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "me:hunter2@host:4317", "host:4317"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "ftp://me:hunter2/@?@host", "ftp://host"),
        ("OTEL_EXPORTER_ZIPKIN_ENDPOINT", "http://[::1]:9411/?to=hunter2@b", "http://[::1]:9411/"),
        ("OTEL_TRACES_SAMPLER_ARG", "endpoint=http://hunter2@host,rate=1", "endpoint=http://host,rate=1"),
        ("OTEL_RESOURCE_ATTRIBUTES", "team=a,api_key=hunter2,tokenizer=b", "team=a,tokenizer=b"),
        ("OTEL_EXPORTER_JAEGER_PASSWORD", "hunter2", None),
        ("OTEL_VENDOR_API_KEY", "hunter2", None),
        ("OTEL_EXPORTER_OTLP_LOGS_HEADERS", "key=hunter2", None),
        ("OTEL_EXPORTER_OTLP_CLIENT_KEY", "/etc/key.pem", "/etc/key.pem"),
    ],
)
def test_a_secret_is_neither_pickled_nor_quoted_in_a_warning(monkeypatch, name, value, left):
    monkeypatch.setenv(name, value)
    assert secrets.public(name, value) == left
    sent = pickle.dumps(otel_gpu.worker(abs))
    assert b"hunter2" not in sent and (left is None or left.encode() in sent)
    assert "hunter2" not in str([variable.problem() for variable in standard.VARIABLES.values()])


def test_a_worker_keeps_its_own_password_and_makes_one_span_for_a_traced_function(programs, receiver):
    code = """
        import concurrent.futures as futures, multiprocessing

        @otel_gpu.span
        def infer():
            pass

        if __name__ == "__main__":
            otel_gpu.configure()
            spawn = multiprocessing.get_context("spawn")
            for pool in (futures.ThreadPoolExecutor(1), futures.ProcessPoolExecutor(1, spawn)):
                with pool, otel_gpu.span("request"):
                    pool.submit(otel_gpu.worker(infer)).result()
                    pool.submit(otel_gpu.worker(otel_gpu.worker(infer))).result()
    """
    settings = receiver.settings("http/protobuf")
    endpoint = settings["OTEL_EXPORTER_OTLP_ENDPOINT"].replace("://", "://me:hunter2@")
    programs.run(code, **settings | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint})
    assert sorted(receiver.names) == ["infer"] * 4 + ["request"] * 2
    requests = {span.span_id for span in receiver.spans if span.name == "request"}
    assert {span.parent_span_id for span in receiver.spans if span.name == "infer"} == requests
    assert all("authorization" in headers for _, headers in receiver.requests)
