"""A process's records on their way through the gateway to Jaeger, and back to the report."""

from tests.analysis.samples import cli, report
from tests.backends.test_gateway import gateway_to
from tests.support.backends import poll

PROGRAM = """
otel_gpu.configure(service_name="endings")
for _ in range(5):
    with otel_gpu.step():
        pass
sys.exit(3)
"""


def test_a_crash_is_reported_although_both_samplers_drop_everything(stack, programs, tmp_path):
    with gateway_to(stack.jaeger, tmp_path, GATEWAY_KEEP_PERCENT="0") as gateway:
        endpoint = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{gateway.otlp_address}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        }
        programs.run(PROGRAM, 3, OTEL_GPU_TRACE_DIR=None, OTEL_TRACES_SAMPLER="always_off", **endpoint)
        source = stack.jaeger.url, "--service", "endings"
        poll(lambda: cli("report", *source).out, lambda out: "crashed" in out, 30)
    result = report(*source)
    assert [(run["state"], run["steps"]) for run in result["runs"]] == [("crashed", 5)]
    assert "exited with status 3 after step 4, at program.py:8" in result["findings"][0]["summary"]
    assert result["spans"] == []
