import pytest
import torch


@pytest.fixture
def cuda():
    """An idle device with a context."""
    from tests.support import gpu

    gpu.start()
    yield
    torch.cuda.synchronize()


@pytest.fixture
def two_devices(cuda):
    from tests.support import gpu

    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    gpu.start("cuda:1")
