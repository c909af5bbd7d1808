import pytest

from otel_gpu._entry import automatic as hooks


@pytest.fixture
def automatic():
    """The hooks of `otel-gpu run`, in this process."""
    hooks.install()
    yield
    hooks.uninstall()
