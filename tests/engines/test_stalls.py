"""A stall's report, with no engine."""

from tests.support.programs import spans_in


def test_a_step_that_ends_while_it_is_being_reported_is_no_hang(programs):
    """So it goes when a stopped process is continued: all its threads wake together."""
    code = """
        from otel_gpu._instrumentation.libraries import engines
        otel_gpu.configure()
        engines.STALL_S, steps, report = 0, engines.Steps(), engines.Steps._report
        steps._report = lambda *args: (steps.end(), otel_gpu.flush(), report(steps, *args))
        steps.begin((1, b"", (0, 1, 0, 0.5, 1, 0), b""), 0)
        steps.check()
        steps.check()
    """
    programs.run(code)
    ends = {span["name"]: span["end"] for span in spans_in(programs.folder, records=True)}
    assert ends["otel_gpu.stall"] < ends["otel_gpu.stopped"]
