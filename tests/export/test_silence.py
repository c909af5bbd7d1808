"""No span is lost without a word, and no warning comes without a cause."""

import pytest

from otel_gpu._export import otlp

SERVER = """
    from opentelemetry.sdk.trace import TracerProvider, sampling
    from otel_gpu._core import sampling as watch

    def serve(sampler):
        framework = TracerProvider(sampler).get_tracer("framework")
        with framework.start_as_current_span("request"), otel_gpu.span("predict"):
            pass
"""
UNSAMPLED = "    serve(sampling.ALWAYS_OFF)\n"
CONFIGURE = "    otel_gpu.configure()\n"
OWN_PROVIDER = "    from opentelemetry import trace\n    trace.set_tracer_provider(TracerProvider({}))\n"


@pytest.mark.parametrize("setup", [CONFIGURE, OWN_PROVIDER.format("") + CONFIGURE])
def test_when_every_parent_is_unsampled_exit_names_the_fix(programs, setup):
    result = programs.run(SERVER + setup + UNSAMPLED * 2)
    (warning,) = result.warnings
    assert "unsampled parent" in warning and "OTEL_TRACES_SAMPLER=always_on" in warning
    result = programs.run(SERVER + setup + UNSAMPLED, OTEL_TRACES_SAMPLER="always_on")
    assert ([span["name"] for span in result.spans], result.err) == (["predict"], "")


def test_a_server_that_runs_on_is_told_once_too_though_its_start_was_sampled(programs):
    load = "    with otel_gpu.span('load'), otel_gpu.span('read'): watch._WARN_AFTER = 0\n"
    code = SERVER + CONFIGURE + load + UNSAMPLED * 5 + "    os._exit(0)"
    assert len(programs.run(code).warnings) == 1


@pytest.mark.parametrize(
    ("code", "sampler"),
    [
        (CONFIGURE + UNSAMPLED * 3 + "    serve(sampling.ALWAYS_ON)\n" + UNSAMPLED, None),
        (CONFIGURE + UNSAMPLED, "parentbased_always_on"),
        (OWN_PROVIDER.format("sampling.ParentBasedTraceIdRatio(0.5)") + CONFIGURE + UNSAMPLED, None),
    ],
)
def test_sampling_that_works_or_was_chosen_gets_no_warning(programs, code, sampler):
    assert programs.run(SERVER + code, OTEL_TRACES_SAMPLER=sampler).err == ""


@pytest.mark.parametrize("setup", ["", OWN_PROVIDER.format("")])
def test_a_trace_folder_that_nothing_writes_to_gets_one_warning(programs, setup):
    code = SERVER + setup + "    for _ in range(3): otel_gpu.span(os.getpid)()"
    (warning,) = programs.run(code).warnings
    assert "OTEL_GPU_TRACE_DIR" in warning and "otel_gpu.configure()" in warning
    assert not programs.folder.exists()


def test_a_capture_or_a_span_after_shutdown_is_no_forgotten_configure(programs):
    code = """
        work = otel_gpu.span(os.getpid)
        with otel_gpu.testing.capture():
            work()
        otel_gpu.configure()
        otel_gpu.shutdown()
        work()
    """
    assert programs.run(code).err == ""


@pytest.mark.parametrize("form", ["", "TRACES_", "METRICS_"])
@pytest.mark.parametrize(("text", "seconds"), [("0.5", 0.5), ("120", 120), ("999", 999), ("1000", 1)])
def test_a_timeout_under_1000_is_seconds(monkeypatch, form, text, seconds):
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{form}TIMEOUT", text)
    assert otlp.timeout("metrics" if form == "METRICS_" else "traces") == seconds
