"""This process's place in the job, and the life of its process group."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from instep.errors import InstepError

_initialized = False
_timeout_s: float | None = None
_callbacks: list[Callable[[], object]] = []


def init(
    backend: str | None = None,
    *,
    device: torch.device | str | int | None = None,
    timeout: float | timedelta | None = None,
) -> None:
    global _initialized, _timeout_s
    if _initialized:
        return
    _timeout_s = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if world_size() > 1 and not dist.is_initialized():
        dist.init_process_group(backend or "gloo", timeout=timedelta(seconds=timeout_s()))
    _initialized = True
    atexit.register(shutdown)


def shutdown() -> None:
    global _initialized
    _initialized = False
    while _callbacks:
        _callbacks.pop()()
    if dist.is_initialized():
        dist.destroy_process_group()


def on_shutdown(callback: Callable[[], object]) -> None:
    _callbacks.append(callback)


def require_init(what: str) -> None:
    if not _initialized and world_size() > 1:
        if not dist.is_initialized():
            raise InstepError(f"{what} needs the other ranks. Call instep.init() first.")
        init()


def timeout_s() -> float:
    return _timeout_s or float(os.environ.get("INSTEP_TIMEOUT", 300))


def is_initialized() -> bool:
    return _initialized


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", rank()))


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


def node_rank() -> int:
    return int(os.environ.get("GROUP_RANK", os.environ.get("NODE_RANK", 0)))


def device() -> torch.device:
    return torch.device("cpu")


def is_main() -> bool:
    return rank() == 0
