import re
import socket
import urllib.request

import pytest
from pytest import approx

from tests.support.backends import free_address, prometheus

OWN_METERS = """
    from opentelemetry import metrics
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    otel_gpu.span("before there were metrics")(os.getpid)()
    reader = InMemoryMetricReader()
    metrics.set_meter_provider(MeterProvider([reader]))

    def points(name):
        otel_gpu.flush(60)
        scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [point for m in scopes[0].metrics if m.name == name for point in m.data.data_points]
"""


@pytest.mark.gpu
def test_a_p95_query_gives_the_known_answer_through_the_collector(programs, stack, protocol):
    service = f"p95-{protocol[:4]}"
    programs.run(
        """
        otel_gpu.configure()
        gpu.start()
        gpu.work(300)
        for number in range(100):
            with otel_gpu.span("infer"):
                gpu.work(40 if number % 10 == 0 else 2)
                kept = gpu.allocate(50)
        """,
        OTEL_EXPORTER_OTLP_ENDPOINT=stack.grpc_endpoint if protocol == "grpc" else stack.http_endpoint,
        OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
        OTEL_METRICS_EXPORTER="otlp",
        OTEL_SERVICE_NAME=service,
        OTEL_TRACES_SAMPLER="traceidratio",
        OTEL_TRACES_SAMPLER_ARG=0.5,
        OTEL_GPU_TIMELINE="off",
        RANK=3,
    )
    series = f'{{job="{service}",span_name="infer",distributed_rank="3"}}'
    with prometheus(stack.metrics_url) as server:

        def value(promql):
            ((_, answer),) = server.query(promql)
            return answer

        buckets = f"otel_gpu_span_gpu_duration_seconds_bucket{series}"
        assert 0.0362 < value(f"histogram_quantile(0.95, {buckets})") <= 0.0512
        assert 0.0016 < value(f"histogram_quantile(0.5, {buckets})") <= 0.00226
        assert value(f"otel_gpu_span_gpu_duration_seconds_sum{series}") == approx(0.58, rel=0.05)
        assert value(f"otel_gpu_span_duration_seconds_count{series}") == 100
        assert value(f"otel_gpu_span_gpu_memory_peak_bytes_sum{series}") == 199 * 50 * 2**20
        assert value(f'otel_gpu_memory_allocated_bytes{{job="{service}",gpu_device="cuda:0"}}') == 50 * 2**20
        assert value(f'otel_gpu_spans_dropped_total{{job="{service}",reason="queue_full"}}') == 0
        exemplars = server.exemplars(buckets)
    sampled = {span["trace_id"] for span in stack.spans(service, 20)}
    assert len(sampled) < 100
    assert exemplars and {exemplar["trace_id"] for exemplar in exemplars} <= sampled


def test_an_applications_meter_provider_counts_calls_by_name_and_error(programs):
    result = programs.run(
        OWN_METERS
        + """
    for number in range(300):
        otel_gpu.span(f"user {number}")(os.getpid)()
    try:
        otel_gpu.span("user 0")(lambda: int("text"))()
    except ValueError:
        pass
    print(json.dumps([[dict(p.attributes), p.count, p.explicit_bounds] for p in points("otel_gpu.span.duration")]))
        """,
        OTEL_GPU_DURATION_BUCKETS="0.001, 0.1,10",
    )
    counts = {(labels["span.name"], labels.get("error.type")): count for labels, count, _ in result.value}
    expected = {(f"user {number}", None): 1 for number in range(200)}
    assert counts == expected | {("_OTHER", None): 100, ("user 0", "ValueError"): 1}
    assert result.value[0][2] == [0.001, 0.1, 10]


def served_counts(port):
    text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30).read().decode()
    return re.findall(r'^otel_gpu_span_duration_seconds_count{.*span_name="(.*?)".*} (\S+)$', text, re.M)


def test_ranks_and_forks_on_one_host_each_serve_their_own_metrics(programs):
    code = """
        import logging
        logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(message)s")
        otel_gpu.configure()
        otel_gpu.span("rank " + os.environ["RANK"])(os.getpid)()
        otel_gpu.flush()
        if os.environ["RANK"] == "1" and os.fork() == 0:
            otel_gpu.span("child")(os.getpid)()
            otel_gpu.flush()
            print("ready")
        elif os.environ["RANK"] != "1":
            print("ready")
        sys.stdin.read()
    """
    with socket.create_server(("127.0.0.1", 0)) as taken:  # rank 0's port
        base = taken.getsockname()[1]
        settings = {"OTEL_METRICS_EXPORTER": "prometheus", "LOCAL_WORLD_SIZE": 2, "WORLD_SIZE": 2}
        settings |= {"OTEL_EXPORTER_PROMETHEUS_HOST": "127.0.0.1", "OTEL_EXPORTER_PROMETHEUS_PORT": base}
        ranks = [programs.start(code, **settings, RANK=rank, LOCAL_RANK=rank) for rank in (0, 1)]
        ports = [
            int(line.rsplit(":")[-1]) for rank in ranks for line in iter(rank.stdout.readline, "ready\n")
        ]
        assert [served_counts(port) for port in ports] == [
            [(name, "1.0")] for name in ("rank 0", "rank 1", "child")
        ]
        assert base not in ports
    assert [programs.finish(rank).warnings for rank in ranks] == [[], []]


def test_a_dead_metrics_endpoint_does_not_hold_the_exit(programs):
    process = programs.start(
        "otel_gpu.configure(); otel_gpu.span('work')(os.getpid)()",
        OTEL_METRICS_EXPORTER="otlp",
        OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=f"http://{free_address()}",
        OTEL_EXPORTER_OTLP_TIMEOUT=3_600_000,
        OTEL_GPU_EXIT_TIMEOUT=1,
    )
    assert len(programs.finish(process, timeout=25).spans) == 1


def test_the_log_line_needs_no_exporter_and_is_one_line(programs):
    code = """
        import logging
        otel_gpu.span("two\\nlines")(os.getpid)()
        otel_gpu.flush()
        logging.basicConfig(format="%(name)s: %(message)s")
        otel_gpu.span("logged")(os.getpid)()
    """
    lines = programs.run(code, OTEL_GPU_LOG_SPANS="TRUE", OTEL_GPU_TRACE_DIR=None).err.splitlines()
    expected = ["two\\nlines host=Nms gpu=no_device", "otel_gpu.spans: logged host=Nms gpu=no_device"]
    assert [re.sub(r"\d+\.\d+", "N", line) for line in lines] == expected
