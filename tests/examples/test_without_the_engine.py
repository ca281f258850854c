import pytest
import torch
from support.examples import losses_in, run_example
from torch import nn


def test_stock_ddp_follows_one_process():
    alone, together = (losses_in(run_example(nproc, "stock_ddp.py")) for nproc in (1, 2))
    assert len(alone) == 5 and alone[-1] < alone[0] / 2
    assert together == pytest.approx(alone, abs=1e-4)


def test_fsdp_follows_one_process_across_a_change_of_size(tmp_path):
    alone = losses_in(run_example(1, "fsdp.py"))
    first = losses_in(run_example(2, "fsdp.py", "--checkpoints", tmp_path, "--epochs=3"))
    rest = losses_in(run_example(3, "fsdp.py", "--checkpoints", tmp_path))
    assert len(alone) == 5 and alone[-1] < alone[0] / 2
    assert first + rest == pytest.approx(alone, abs=1e-4)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch 2.9's pipelining aborts over Gloo")
def test_the_pipeline_follows_one_process():
    torch.manual_seed(0)
    points = torch.randn(10, 48, 8)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for inputs in list(points) * 5:
        loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(dim=1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses_in(run_example(2, "pipeline.py")) == pytest.approx(losses[9::10], abs=1e-4)
