"""Runs one training function on several ranks and in one process on the joined batch, and compares."""

import contextlib
import sys

import cloudpickle
import pytest
import torch
from torch import nn

import instep
from support.ranks import run_ranks

ROWS = 4
"""Items that each rank gets in a batch."""

both_transports = pytest.mark.parametrize(
    "env", [{"INSTEP_SHM": "1"}, {"INSTEP_SHM": "0"}], ids=["shm", "gloo"]
)


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise ValueError("bad batch")


def mlp(*widths):
    layers = [nn.Linear(a, b) for a, b in zip(widths or (6, 8, 8), widths[1:] or (8, 8, 2), strict=False)]
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.Tanh())][:-1])


def rows_of(rank, step, shape=(6,)):
    return torch.randn(ROWS, *shape, generator=torch.Generator().manual_seed(1000 * step + rank))


class Setting:
    """A training function's view of the job. The oracle stands for all ranks, and uses nothing of instep."""

    def __init__(self, size, is_oracle):
        self.size = size
        self.is_oracle = is_oracle
        self.ranks = range(size) if is_oracle else [instep.rank()]

    def replicate(self, model, **options):
        # Tiny buckets, so that even these models have several on their way during backward.
        return model if self.is_oracle else instep.replicate(model, **{"bucket_mb": 1e-4} | options)

    def no_sync(self, model):
        return contextlib.nullcontext() if self.is_oracle else instep.no_sync(model)

    def batch(self, step, shape=(6,)):
        return torch.cat([rows_of(rank, step, shape) for rank in self.ranks])

    def mean(self, loss_of_rank):
        """The loss, where ranks compute it in different ways."""
        return sum(loss_of_rank(rank) for rank in self.ranks) / len(self.ranks)


def _run(train, size):
    torch.set_default_dtype(torch.float64)
    # Ranks start from different weights, and only the first one's are the oracle's.
    torch.manual_seed(instep.rank())
    result = _plain(train(Setting(size, is_oracle=False)))
    torch.manual_seed(0)
    return result, _plain(train(Setting(size, is_oracle=True))) if instep.is_main() else None


def _plain(result):
    return dict(result.state_dict()) if isinstance(result, nn.Module) else result


def assert_same_as_one_process(train, env, nproc=2, tolerance=1e-12):
    """`train(setting)` returns a model, or any nest of tensors."""
    cloudpickle.register_pickle_by_value(sys.modules[train.__module__])
    results, (expected, *_) = zip(*run_ranks(nproc, _run, train, nproc, env=env), strict=True)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
    torch.testing.assert_close(results[0], expected, rtol=tolerance, atol=tolerance)


def sgd(*models):
    """Momentum and decay make a gradient of zeros act differently from none."""
    params = [param for model in models for param in model.parameters()]
    return torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.01)


def fit(model, loss_at, steps=4, optimizer=None):
    optimizer = optimizer or sgd(model)
    for step in range(steps):
        loss_at(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model
