import os
import signal
import tempfile

import pytest

import otel_gpu
from otel_gpu._config import state
from otel_gpu._core import active
from otel_gpu._instrumentation.runtime.collections import Collections
from otel_gpu._training import steps
from otel_gpu._util import log
from tests import cudasim
from tests.support.needs import missing

pytest_plugins = [
    "tests.support.backends",
    "tests.support.browser",
    "tests.support.helper",
    "tests.support.programs",
    "tests.support.receiver",
]

for name in list(os.environ):
    if name.startswith(("OTEL_", "SLURM_", "OMPI_", "PMI_")) or name in (
        "RANK",
        "LOCAL_RANK",
        "WORLD_SIZE",
        "TRACEPARENT",
    ):
        del os.environ[name]

# Spans that no setting sends anywhere are kept under this folder, which would be in the user's home.
_state = tempfile.TemporaryDirectory(prefix="otel-gpu-state-")
os.environ["XDG_STATE_HOME"] = _state.name

# A shell starts background jobs with SIGINT ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

Collections.min_pause_ns = 10**15  # a chance collection would add a span to any test

try:
    cudasim.load()
    NO_CUDA = None
except cudasim.UnavailableError as error:
    NO_CUDA = str(error)


def pytest_report_header():
    return f"CUDA: {NO_CUDA or ('a GPU' if cudasim.has_real_gpu() else 'the simulated runtime')}"


def pytest_runtest_setup(item):
    if NO_CUDA and (item.get_closest_marker("gpu") or item.get_closest_marker("simulator")):
        missing(NO_CUDA)
    if item.get_closest_marker("simulator") and cudasim.has_real_gpu():
        pytest.skip("it needs the simulated runtime's controls, and this machine has a GPU")


@pytest.fixture(autouse=True)
def strict():
    """Fails a test in which the library's guard hid a failure, or a span was left open."""
    log.failures = []
    log._said.clear()
    yield
    state.chosen_level = None
    state.read_settings()
    left_open = [span.name for span in active.open_spans()]
    for span in active.open_spans():
        span.close(unfinished=True)
    if steps.in_use():
        otel_gpu.shutdown()  # writes the training log's last window, which would be the next test's first
        steps._counters.clear()
    assert not log.failures, log.failures[0]
    assert not left_open
