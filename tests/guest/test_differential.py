"""A program gives the same results untraced and under each entry point."""

import json
from pathlib import Path

import pytest

from tests.support.programs import Programs, named

USES = Path(__file__).with_name("uses.py")


@pytest.fixture(scope="module")
def untraced(tmp_path_factory):
    programs = Programs(tmp_path_factory.mktemp("untraced"), with_gpu=False)
    return json.loads(programs.finish(programs.launch(USES, "untraced")).out.splitlines()[-1])


@pytest.mark.parametrize(
    ("words", "span"),
    [
        ([USES, "configure"], "checkpoint.save"),
        ([USES, "instrument"], "generate"),
        (["-m", "otel_gpu", "run", USES, "untraced"], "step"),
    ],
    ids=["configure", "instrument", "run"],
)
def test_ordinary_uses_give_the_same_results(programs, receiver, untraced, words, span):
    settings = receiver.settings("http/protobuf") | {"OTEL_GPU_TRACE_DIR": programs.folder}
    result = programs.finish(programs.launch(*words, **settings))
    traced = json.loads(result.out.splitlines()[-1])
    for use, expected in untraced.items():
        assert traced[use] == expected, use
    assert named(result.spans, span) and not result.warnings and "Traceback" not in result.err


def test_exit_is_silent_where_dill_keeps_modules_alive(programs):
    code = """
        import dill, torch
        otel_gpu.configure()
        otel_gpu.instrument(model := torch.nn.Linear(2, 1), optimizer := torch.optim.SGD(model.parameters()))
        model(torch.ones(2)).backward()
        optimizer.step()
    """
    assert programs.run(code).err == ""


def test_spans_of_exit_hooks_arrive_whenever_those_were_registered(programs):
    code = """
        import atexit
        atexit.register(otel_gpu.span("early")(time.sleep), 0.3)
        otel_gpu.configure()
        atexit.register(otel_gpu.span("late")(os.getpid))
    """
    result = programs.run(code)
    assert ([span["name"] for span in result.spans], result.err) == (["late", "early"], "")


@pytest.mark.parametrize("stub", ["mock.MagicMock()", "types.ModuleType('torch')"])
def test_a_stub_for_torch_is_left_alone(programs, stub):
    code = f"import types; from unittest import mock; sys.modules['torch'] = {stub}\n"
    result = programs.run(code + "otel_gpu.configure(); otel_gpu.span('work')(dir)()")
    assert ([span["name"] for span in result.spans], result.err) == (["work"], "")


def test_a_lazy_import_stays_lazy_and_is_traced_once_it_runs(programs):
    code = """
        import importlib.util
        spec = importlib.util.find_spec("torch")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        torch = sys.modules["torch"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(torch)
        otel_gpu.span("work", attributes={"sizes": [1]})(dir)()
        assert "torch._C" not in sys.modules
        torch.nn.Linear(1, 1)(torch.ones(1))
    """
    result = programs.command("run", programs.write(code))
    assert [span["name"] for span in result.spans] == ["work", "forward Linear"]


@pytest.mark.parametrize("name", ["builtins.open", "os.open", "socket.socket", "socket.getaddrinfo"])
def test_a_mock_of_files_or_sockets_gets_no_call_and_loses_no_span(programs, receiver, name):
    code = f"""
        from unittest import mock
        otel_gpu.configure()
        with mock.patch("{name}") as mocked:
            otel_gpu.span("work")(dir)()
            print(json.dumps([otel_gpu.flush(60), mocked.called]))
    """
    result = programs.run(
        code, **receiver.settings("http/protobuf") | {"OTEL_GPU_TRACE_DIR": programs.folder}
    )
    assert (result.value, receiver.names, len(result.spans)) == ([True, False], ["work"], 1)


def test_a_mock_of_the_network_sees_no_request_of_ours(programs, receiver):
    code = """
        from unittest import mock
        otel_gpu.configure()
        with mock.patch("http.client.HTTPConnection.request") as one, mock.patch("socket.create_connection") as other:
            otel_gpu.span("work")(dir)()
            print(json.dumps([otel_gpu.flush(60), one.called, other.called]))
    """
    assert programs.run(code, **receiver.settings("http/protobuf")).value == [True, False, False]


def test_a_daemon_gets_its_standard_descriptors_back(programs, receiver, protocol):
    code = """
        def daemon():
            os.closerange(0, 3)
            otel_gpu.span("work")(dir)()
            otel_gpu.flush(60)
            return [os.open(os.devnull, os.O_RDWR) for _ in range(3)] != [0, 1, 2]
        if (pid := os.fork()) == 0:
            os._exit(daemon())
        print(os.waitpid(pid, 0)[1])
    """
    settings = receiver.settings(protocol) | {"OTEL_GPU_TRACE_DIR": programs.folder}
    result = programs.finish(programs.launch("-m", "otel_gpu", "run", programs.write(code), **settings))
    assert (result.value, receiver.names) == (0, ["work"])


def test_a_fork_at_exit_prints_nothing_and_a_forks_provider_has_its_pid(programs, receiver):
    code = """
        import atexit
        from opentelemetry import metrics, trace
        otel_gpu.configure()

        @atexit.register
        def fork():
            if (pid := os.fork()) == 0:
                os._exit(trace.get_tracer_provider().resource.attributes["process.pid"] != os.getpid())
            print(os.waitpid(pid, 0)[1])
    """
    result = programs.run(code, **receiver.settings("http/protobuf"), OTEL_METRICS_EXPORTER="otlp")
    assert (result.value, result.err) == (0, "")


def test_a_child_in_another_directory_writes_to_its_parents_relative_folder(programs):
    code = f"""
        import multiprocessing
        if __name__ == "__main__":
            os.chdir({str(programs.folder.parent)!r})
            otel_gpu.configure()
            os.mkdir("elsewhere")
            os.chdir("elsewhere")
            (child := multiprocessing.get_context("spawn").Process(target=otel_gpu.span("child")(os.getpid))).start()
            child.join()
            otel_gpu.shutdown()
            print(json.dumps(os.environ["OTEL_GPU_TRACE_DIR"]))
    """
    result = programs.run(code, OTEL_GPU_TRACE_DIR=programs.folder.name)
    assert (result.value, [span["name"] for span in result.spans]) == (programs.folder.name, ["child"])
