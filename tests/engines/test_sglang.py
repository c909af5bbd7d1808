"""SGLang's server, whose tests run in order and end it."""

import os
import signal
import time

import pytest

from tests.analysis.samples import report
from tests.engines import checks, servers
from tests.engines.servers import prompt
from tests.support.programs import named

# It admits more requests than will fit, which it otherwise avoids.
FLAGS = "--max-running-requests 4 --max-total-tokens 1060 --schedule-conservativeness 0.01"


@pytest.fixture(scope="module")
def server(tmp_path_factory, model, metrics):
    home, settings = tmp_path_factory.mktemp("sglang"), {"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": 8}
    with servers.Server("sglang", home, model, *FLAGS.split(), **metrics.settings, **settings) as running:
        yield running


class TestServer(checks.AnyServer):
    two_choices = 3  # one fills the cache with the prompt

    def test_an_idle_server_is_no_hang_and_its_stop_loses_nothing(self, server):
        time.sleep(6)
        server.complete(prompt(77), 9)
        server.process.send_signal(signal.SIGINT)  # at which it kills its scheduler
        server.process.wait(120)
        spans, found = server.spans(), report(server.folder)
        assert named(spans, "generate")[-1]["attributes"]["gen_ai.usage.input_tokens"] == 77
        assert named(spans, "engine.step")[-1]["end"] > named(spans, "decode")[-1]["start"]
        assert [run["state"] for run in found["runs"]] == ["terminated"]
        assert not {each["kind"] for each in found["findings"]} & {"hang", "silent_rank", "crash"}


def test_its_own_tracing_goes_on_and_an_error_of_its_scheduler_is_named(tmp_path, model, receiver):
    own = ["--enable-trace", "--otlp-traces-endpoint", receiver.grpc().removeprefix("http://")]
    with servers.Server("sglang", tmp_path, model, *FLAGS.split(), *own) as server:
        (generate,) = checks.together(server, 1, 5, 3)
        server.wait_until(lambda: "prefill_forward" in receiver.names, 60)
        os.kill(generate["resource"]["process.pid"], signal.SIGUSR2)
        server.process.wait(120)
    assert not {"generate", "queue", "engine.step"} & set(receiver.names)
    found = report(server.folder)
    assert [run["state"] for run in found["runs"]] == ["crashed"]
    assert (
        found["findings"][0]["kind"] == "crash" and "KeyError: 'planted'" in found["findings"][0]["summary"]
    )
