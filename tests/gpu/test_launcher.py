import pytest
import torch
from support.jobs import RUNTIME

import instep

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def test_warm_started_ranks_use_cuda_and_a_restart_frees_it(jobs):
    jobs.script(
        RUNTIME,
        """
        free, _ = torch.cuda.mem_get_info()
        print("free", free >> 30)
        hoard = torch.empty(free // 2, dtype=torch.uint8, device=instep.device())
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        """,
    )
    job = jobs.run("-n 1 -v --max-restarts 1")
    assert "start method fork" in job.err
    first, second = map(int, job.wait_for(r"free (\d+)", 2))
    assert second >= first - 1


def test_launch_works_after_the_caller_has_used_cuda():
    torch.ones(1, device="cuda").item()
    assert instep.launch(lambda: instep.device().type, nproc=1) == ["cuda"]


@two_gpus
def test_a_hang_under_nccl_blames_the_absent_rank(jobs):
    jobs.script(
        RUNTIME,
        """
        value = torch.ones(1, device=instep.device())
        torch.distributed.all_reduce(value)
        if rank == 1: time.sleep(600)
        torch.distributed.all_reduce(value)
        value.item()
        """,
    )
    job = jobs.run("-n 2 --hang-timeout 20", status=1)
    assert job.culprit == (1, "hang")
    assert "all_reduce" in job.err
