"""With no exporter, endpoint or folder set. Each program has a network of its own, and so the default port."""

import json
import stat

import pytest

from otel_gpu._config.settings import default_trace_dir
from tests.analysis.samples import report
from tests.support.network import on_loopback_only
from tests.support.programs import named, spans_in

WORK = """
    def work(name="work", count=1):
        for _ in range(count):
            with otel_gpu.span(name, attributes={"text": "x" * 500}):
                pass
"""
COLLECTOR = """
    from tests.support.receiver import Receiver
    receiver = Receiver()
"""


@pytest.fixture
def kept(programs):
    return programs.home / "state" / "otel-gpu" / "traces"


@pytest.fixture
def run(programs):
    def run(code=None, words=(), **settings):
        settings = {"OTEL_GPU_TRACE_DIR": None, "XDG_STATE_HOME": programs.home / "state"} | settings
        words = words or [programs.write(WORK + code)]
        return programs.finish(programs.spawn(on_loopback_only(*words), **settings))

    return run


def test_all_spans_are_kept_in_private_and_one_line_says_where(run, kept):
    code = """
    import multiprocessing
    otel_gpu.configure()
    if __name__ == "__main__":
        work(count=2000)
        otel_gpu.flush(60)
        for method in ("fork", "spawn"):
            child = multiprocessing.get_context(method).Process(target=work)
            child.start()
            child.join()
    """
    (line,) = run(code, http_proxy="http://127.0.0.1:9").err.splitlines()
    assert str(kept) in line and "otel-gpu show" in line and "localhost:4318" in line
    assert len(named(spans_in(kept), "work")) == 2002
    assert {stat.S_IMODE(path.stat().st_mode) for path in kept.iterdir()} == {0o600}
    assert stat.S_IMODE(kept.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("ending", "status", "state"), [("os.abort()", -6, "crashed"), ("raise SystemExit(0)", 0, "finished")]
)
def test_how_a_program_ended_is_kept_too(programs, kept, ending, status, state):
    script = programs.write(f"otel_gpu.flush(60)\n{ending}")
    settings = {"OTEL_GPU_TRACE_DIR": None, "XDG_STATE_HOME": programs.home / "state"}
    programs.finish(programs.spawn(on_loopback_only("-m", "otel_gpu", "run", script), **settings), status)
    assert [run["state"] for run in report(kept)["runs"]] == [state]


def test_a_collector_gets_the_spans_while_it_listens_and_through_a_restart(run, kept):
    code = """
    otel_gpu.configure()
    work("before"), otel_gpu.flush(60)
    receiver.http(port=4318)
    work("during"), otel_gpu.flush(60)
    receiver.close()
    work("restart"), time.sleep(0.5)
    receiver.http(port=4318)
    otel_gpu.flush(60)
    receiver.close()
    work("after")
    print(json.dumps(receiver.names))
    """
    result = run(COLLECTOR + code)
    assert (result.value, len(result.warnings)) == (["during", "restart"], 1)
    assert [span["name"] for span in spans_in(kept)] == ["before", "after"]


@pytest.mark.parametrize(
    ("setup", "settings", "warning"),
    [
        (COLLECTOR + "    receiver.http(port=4318)\n", {}, ""),
        ("", {"OTEL_TRACES_EXPORTER": "none"}, ""),
        ("", {"OTEL_TRACES_EXPORTER": "otlp"}, "lost"),
        ("", {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://localhost:4318"}, "lost"),
        ("", {"XDG_STATE_HOME": "/dev/null/state"}, "can't be kept in a folder"),
    ],
)
def test_nothing_is_kept_where_a_collector_or_a_setting_takes_the_spans(run, kept, setup, settings, warning):
    code = "    otel_gpu.configure(), work(), otel_gpu.flush(60)"
    result = run(setup + code, **settings, OTEL_EXPORTER_OTLP_TIMEOUT=0.1 if warning else None)
    assert warning in result.err and bool(warning) == bool(result.err)
    assert not kept.parent.exists()


def test_the_oldest_files_go_past_a_gigabyte_and_other_ranks_say_nothing(run, kept):
    kept.mkdir(parents=True)
    for name, size in (("host-1-0000000a.jsonl", 600_000_000), ("host-2-0000000b.jsonl", 400_000_000)):
        with (kept / name).open("w") as file:
            file.write(json.dumps({"resourceSpans": [{"resource": {}}]}, separators=(",", ":")))
            file.truncate(size)  # which takes no room
    assert run("    otel_gpu.configure(), work()", RANK=1, LOCAL_RANK=1, WORLD_SIZE=2).err == ""
    assert [path.name for path in kept.glob("host-?-0000000?.jsonl")] == ["host-2-0000000b.jsonl"]


def test_doctor_names_the_folder_and_finds_no_problem(run, kept):
    assert f"{kept}: writable" in run(words=("-m", "otel_gpu", "doctor")).out


@pytest.mark.parametrize("state", ["", "relative"])
def test_the_folder_is_under_home_unless_the_variable_is_an_absolute_path(monkeypatch, tmp_path, state):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", state)
    assert default_trace_dir() == tmp_path / ".local/state/otel-gpu/traces"
