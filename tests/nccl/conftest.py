import pytest

from tests import cudasim
from tests.support import nccl
from tests.support.needs import missing
from tests.support.programs import Programs


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Four ranks that the module's tests share, or two on a machine with fewer GPUs."""
    try:
        cudasim.environment()
    except cudasim.UnavailableError as error:
        missing(str(error))
    programs = Programs(tmp_path_factory.mktemp("ranks"), with_gpu=True)
    group = nccl.Ranks(programs, 4 if nccl.most_ranks() >= 4 else 2)
    yield group
    group.close()
