import os
import signal

import pytest
import torch
import torch.distributed as dist
from support.ranks import run_ranks

import instep
from instep.errors import UsageError

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]
needs_two = pytest.mark.skipif(GPUS < 2, reason="needs two CUDA devices")


def card(index):
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[index]


def report():
    total = instep.all_reduce(torch.ones(3, device=instep.device()))
    assert total.tolist() == [instep.world_size()] * 3
    assert instep.all_reduce(torch.ones(1)).item() == instep.world_size()
    average = instep.mean(torch.full((2,), float(instep.rank()), device=instep.device()))
    assert average.device == instep.device() and average.tolist() == [(instep.world_size() - 1) / 2] * 2
    with instep.main_first():
        assert torch.ones(1, device="cuda").device == instep.device()
    return str(instep.device()), dist.get_backend() if dist.is_initialized() else None


def test_one_rank_gets_a_gpu_and_no_group():
    assert run_ranks(1, report) == [("cuda:0", None)]


@needs_two
def test_each_rank_gets_its_own_gpu_and_nccl():
    assert run_ranks(2, report) == [("cuda:0", "nccl"), ("cuda:1", "nccl")]


@needs_two
def test_tasks_with_one_gpu_bound_to_each_get_nccl():
    def work():
        os.environ["CUDA_VISIBLE_DEVICES"] = card(instep.rank())
        instep.init()
        return report()

    assert run_ranks(2, work, init=False) == [("cuda:0", "nccl")] * 2


def test_more_ranks_than_gpus_share_over_gloo():
    assert run_ranks(2, report, env={"CUDA_VISIBLE_DEVICES": card(0)}) == [("cuda:0", "gloo")] * 2


def test_nccl_on_a_shared_gpu_is_refused():
    def work():
        with pytest.raises(UsageError, match="share a GPU"):
            instep.init("nccl")

    run_ranks(2, work, init=False, env={"CUDA_VISIBLE_DEVICES": card(0)})


def test_gloo_alone_means_the_cpu():
    def work():
        instep.init("gloo")
        return str(instep.device()), torch.cuda.is_initialized()

    assert run_ranks(2, work, init=False) == [("cpu", False)] * 2


def test_should_stop_does_not_wait_for_the_gpu():
    def work():
        instep.should_stop()
        torch.cuda._sleep(5 * 10**9)
        if instep.is_main():
            signal.raise_signal(signal.SIGUSR1)
        return instep.should_stop() or instep.should_stop(), torch.cuda.current_stream().query()

    assert run_ranks(2, work) == [(True, False)] * 2
