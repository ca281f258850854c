"""The private parts of torch.distributed that the runtime needs, each behind a public way where there is one."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_c10d: Any = dist
_compiled: Any = getattr(torch._C, "_distributed_c10d", None)
_hook_ids = itertools.count(0x1257E9000)

is_profiling: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", lambda: True)


def can_build_groups() -> bool:
    return all(hasattr(dist.ProcessGroup, call) for call in ("_register_backend", "_set_group_name"))


def build_group(
    name: str, store: Any, ranks: Sequence[int], index: int, device: torch.device | None, timeout: timedelta
) -> dist.ProcessGroup:
    """A group that torch's list of groups doesn't have: NCCL's on this device, or Gloo's without one."""
    if device is not None:
        options = _c10d.ProcessGroupNCCL.Options()
        options._timeout = timeout
        options.global_ranks_in_group = list(ranks)
        options.group_name = name
        # The newer backend is bound to its device when it is made, and the older one by its first tensor.
        is_newer = _c10d.ProcessGroupNCCL is getattr(_compiled, "ProcessGroupNCCL2", None)
        inner = _c10d.ProcessGroupNCCL(store, index, len(ranks), options, *[device] * is_newer)
    else:
        inner = _c10d.ProcessGroupGloo(store, index, len(ranks), timeout=timeout)
        inner.options.global_ranks_in_group = list(ranks)
        inner.options.group_name = name
    kind = getattr(dist.ProcessGroup.BackendType, "GLOO" if device is None else "NCCL")
    group = _c10d.ProcessGroup(store, index, len(ranks))
    group._set_default_backend(kind)
    for served in ("cpu", "cuda") if device is None else ("cuda",):
        group._register_backend(torch.device(served), kind, inner)
    group._set_group_name(name)
    return group  # type: ignore[no-any-return]


def record(group: dist.ProcessGroup, ranks: Sequence[int]) -> Callable[[], None]:
    """Have the flight recorder follow a group of `build_group`'s, until the returned function is called or dropped.

    In versions without this hook, each backend records by itself.
    """
    hook = getattr(_compiled, "FlightRecorderHook", None)
    return hook.attach(group, list(ranks)).remove if hook else lambda: None


@contextlib.contextmanager
def watching(group: Any) -> Iterator[Callable[[], bool]]:
    """Gives a function, for any thread, that tells whether a collective has been called on the group since."""
    if hasattr(group, "register_pre_hook"):
        called: set[bool] = set()
        hook_id = next(_hook_ids)
        group.register_pre_hook(hook_id, lambda _: called.add(True))
        try:
            yield lambda: bool(called)
        finally:
            group.unregister_pre_hook(hook_id)
    else:
        before = issued(group)
        yield lambda: issued(group) > before


def issued(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # MPI and most plug-ins don't count
        return 0


def end_workers(loop: Any) -> None:
    """End the workers of a loop over torch's loader now, and not when the garbage collector finds it."""
    if hasattr(loop, "_shutdown_workers"):
        loop._shutdown_workers()
