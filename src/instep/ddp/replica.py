"""Data parallelism by hooks on the model itself."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from instep.dist.transport import open_transport

M = TypeVar("M", bound=torch.nn.Module)
_paused: set[int] = set()


def replicate(model: M, *, group: Any = None, bucket_mb: float | None = None, comm_dtype: Any = None) -> M:
    transport = open_transport("model", group)
    if transport.size == 1:
        return model
    for tensor in [*model.parameters(), *model.buffers()]:
        transport.broadcast(tensor, transport.ranks[0])
    params = [p for p in model.parameters() if p.requires_grad]
    armed = [False]

    def finish() -> None:
        armed[0] = False
        for p in params:
            p.grad = transport.all_reduce(torch.zeros_like(p) if p.grad is None else p.grad, "avg")

    def hook(_: torch.Tensor) -> None:
        if not armed[0] and id(model) not in _paused:
            armed[0] = True
            torch.autograd.Variable._execution_engine.queue_callback(finish)

    for p in params:
        p.register_post_accumulate_grad_hook(hook)
    return model


@contextlib.contextmanager
def no_sync(model: torch.nn.Module) -> Iterator[None]:
    _paused.add(id(model))
    try:
        yield
    finally:
        _paused.discard(id(model))
