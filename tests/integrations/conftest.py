import gc

import pytest

import otel_gpu
from otel_gpu._entry import automatic


@pytest.fixture
def no_collections():
    """A long one would add a `gc` span."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def instrument(no_collections):
    """`otel_gpu.instrument`, undone after the test."""
    handles = []

    def instrument(*args, **options):
        handles.append(otel_gpu.instrument(*args, **options))
        return handles[-1]

    yield instrument
    for handle in handles:
        handle.remove()


@pytest.fixture
def no_code_change(no_collections):
    """What `otel-gpu run` and `opentelemetry-instrument` install."""
    automatic.install()
    yield
    automatic.uninstall()
