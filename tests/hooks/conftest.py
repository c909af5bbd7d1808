import gc

import pytest

from otel_gpu._entry import automatic as hooks


@pytest.fixture
def automatic():
    """The hooks of `otel-gpu run`, in this process."""
    gc.collect()  # an earlier test's optimizer would be found, and say that this program trains
    hooks.install()
    yield
    hooks.uninstall()
