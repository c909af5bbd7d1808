import signal

import pytest

from tests.support.programs import one

PATCH = "from gevent import monkey; monkey.patch_all()"
START = "import otel_gpu; otel_gpu.configure()"
BOTH_ORDERS = pytest.mark.parametrize(
    "start", [f"{PATCH}\n{START}\n", f"{START}\n{PATCH}\n"], ids=["patched first", "patched later"]
)
GREENLETS = """
import gevent, os, sys, time, urllib3
urllib3.util.create_urllib3_context()

def request(number):
    with otel_gpu.span("request"):
        time.sleep(0.01)
        otel_gpu.span("inner")(os.getpid)()

gevent.joinall([gevent.spawn(request, number) for number in range(10)], raise_error=True)
print(otel_gpu.flush(60))
otel_gpu.span("at exit")(os.getpid)()
"""


@BOTH_ORDERS
def test_greenlets_spans_arrive(programs, receiver, protocol, start):
    script = programs.write(start + GREENLETS, prelude=False)
    result = programs.finish(programs.launch(script, **receiver.settings(protocol)), timeout=120)
    assert (result.out, result.err) == ("True\n", "")
    assert sorted(receiver.names) == ["at exit"] + ["inner"] * 10 + ["request"] * 10
    requests = {span.span_id for span in receiver.spans if span.name == "request"}
    assert {span.parent_span_id for span in receiver.spans if span.name == "inner"} == requests


@BOTH_ORDERS
@pytest.mark.parametrize(
    "wait", ["gevent.sleep(600)", "while True: pass"], ids=["in the hub", "never yielding"]
)
def test_sigterm_delivers_and_ends_the_process(programs, start, wait):
    code = f"import gevent\notel_gpu.span('done')(dir)()\nwith otel_gpu.span('open'):\n    print('ready')\n    {wait}"
    process = programs.launch(programs.write(start + code, prelude=False), OTEL_GPU_EXIT_TIMEOUT=20)
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    result = programs.finish(process, -signal.SIGTERM, timeout=60)
    assert one(result.spans, "open")["attributes"]["otel_gpu.unfinished"]
    assert (len(result.spans), result.err) == (2, "")


def test_a_forked_child_does_not_send_its_parents_spans_again(programs):
    code = "import os\notel_gpu.span('parent')(dir)()\nif os.fork(): os.wait()\nelse: otel_gpu.span('child')(dir)()"
    script = programs.write(f"{PATCH}\n{START}\n{code}", prelude=False)
    result = programs.finish(programs.launch(script, PYTHONWARNINGS="ignore:This process"))
    assert ([span["name"] for span in result.spans], result.err) == (["parent", "child"], "")


@pytest.mark.parametrize("patches_first", [True, False])
def test_spans_arrive_over_tls_on_a_new_connection(programs, receiver, protocol, certificate, patches_first):
    start = [
        "from gevent import monkey; monkey.patch_all()",
        "import otel_gpu; otel_gpu.configure(); otel_gpu.flush(60)",
    ]
    (script := programs.home / "served.py").write_text(
        "\n".join(start if patches_first else start[::-1])
        + "\nimport time\nfor _ in 1, 2: otel_gpu.span('work')(dir)(); assert otel_gpu.flush(60); time.sleep(2.5)"
    )
    files = {
        "CERTIFICATE": certificate[0],
        "CLIENT_CERTIFICATE": certificate[0],
        "CLIENT_KEY": certificate[1],
    }
    settings = {f"OTEL_EXPORTER_OTLP_{name}": path for name, path in files.items()}
    programs.finish(programs.launch(script, **receiver.settings(protocol, certificate), **settings))
    assert receiver.names == ["work"] * 2
