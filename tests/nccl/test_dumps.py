"""The dumps that NCCL's watchdog leaves of a job that was not traced."""

import pytest

from tests.analysis.samples import report
from tests.support import nccl

pytestmark = pytest.mark.gpu


def test_the_dumps_alone_name_a_stuck_rank(programs):
    arguments = "ddp watchdog=6 at_once stuck@1"
    nccl.run_job(
        programs, arguments, ranks=2, traced=False, status=1, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=2000
    )
    (finding,) = report(nccl.dump_folder(programs))["findings"]
    assert finding["ranks"] == [1]
    assert "of group 0, where rank 0 has waited" in finding["summary"]
