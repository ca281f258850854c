"""Says which calls count as which kind of time, and wraps each once the script has imported it.

Only methods and inner functions are wrapped, never a name such as ``torch.save``. A preloaded library may have taken
that name already, and the warm start would import it afresh if it found the name changed.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.diagnosis.timing import CHECKPOINT, DATA, WAIT
from instep.worker.hooks import imports
from instep.worker.hooks.fuse import Fuse
from instep.worker.hooks.wrapping import Function
from instep.worker.monitor import Monitor
from instep.worker.steps import Steps
from instep.worker.timing import internals, wrappers
from instep.worker.timing.backward import BackwardWaits
from instep.worker.timing.meter import Meter

Calls = Mapping[str, Sequence[str]]

CALLS: dict[int, Calls] = {
    DATA: {**internals.LOADING, "instep.data.cursor": ("Cursor.begin", "Cursor.take")},
    WAIT: {
        **internals.WAITING,
        "instep.ddp.reducer": ("Reducer.reduce",),
        # A small collective for which all ranks are there takes microseconds, and meets none of these.
        "instep.runtime.transport.barrier": ("Barrier._wait",),
        "instep.runtime.transport.shm": ("ShmTransport._reduce_in_rounds", "ShmTransport.fill"),
        "instep.runtime.transport.gloo": ("GlooTransport.finish", "GlooTransport._trade"),
        "instep.runtime.backends": ("wait_for_gloo",),
    },
    CHECKPOINT: {
        **internals.SAVING,
        "instep.checkpoint.manager": ("Checkpoints.save", "Checkpoints.snapshot", "Checkpoints.wait"),
        "safetensors.torch": ("serialize_file",),
        "accelerate.accelerator": ("Accelerator.save_state", "Accelerator.save_model"),
        "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
        "transformers.trainer": ("Trainer._save_checkpoint", "Trainer.save_model"),
        "lightning.pytorch.trainer.trainer": ("Trainer.save_checkpoint",),
        "pytorch_lightning.trainer.trainer": ("Trainer.save_checkpoint",),
        "lightning.fabric.fabric": ("Fabric.save",),
        "deepspeed.runtime.engine": ("DeepSpeedEngine.save_checkpoint",),
    },
}
_COLLECTIVES = ("all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")
"""How the names of a ProcessGroup's collectives begin."""


def install(monitor: Monitor, steps: Steps) -> None:
    """Called before the script's first line. torch may not be imported yet."""
    fuse = Fuse("the time report")
    meter = Meter(fuse, steps, with_marks=monitor.rank == 0)
    monitor.sampler.read_clock = lambda: meter.read(is_held_up=monitor.sampler.waited_s > 0)
    # torch imports some of the modules itself, and wrapping has to wait until it is whole.
    early: list[tuple[int, Sequence[str], Any]] | None = []

    def wrap(kind: int, paths: Sequence[str], module: Any) -> None:
        if early is None:
            fuse.guard(_wrap_all)(meter, kind, paths, module)
        else:
            early.append((kind, paths, module))

    def hook(torch: Any) -> None:
        nonlocal early
        if early is not None:
            wrappers.keep_from_compiler()
            _wrap_torch(meter, torch)
            _follow_steps(meter, steps, torch)
            monitor.reporters.insert(0, fuse.guard(meter.look))
            imported, early = early, None
            for kind, paths, module in imported:
                wrap(kind, paths, module)

    for kind, calls in CALLS.items():
        for name, paths in calls.items():
            imports.after_import(name, functools.partial(wrap, kind, paths))
    fuse.after_torch(hook)


def _follow_steps(meter: Meter, steps: Steps, torch: Any) -> None:
    def begin(optimizer: Any) -> None:
        params = (param for group in optimizer.param_groups for param in group["params"])
        device = next((param.device for param in params if param.device.type == "cuda"), None)
        meter.begin(torch.cuda, device)
        if device is not None:
            wrap_device_waits(meter, torch)

    def at_first(optimizer: Any) -> None:
        # A new list, since the old one is being walked.
        steps.after_optimizer = [other for other in steps.after_optimizer if other is not at_first]
        meter.fuse.guard(begin)(optimizer)

    steps.after_optimizer.append(at_first)
    steps.after_step.append(meter.end_step)


def _wrap_torch(meter: Meter, torch: Any) -> None:
    for writer in internals.OPENERS:
        opening, closing = wrappers.timed_block(meter, CHECKPOINT, internals.is_for_writing)
        _wrap(torch.serialization, f"{writer}.__enter__", opening)
        _wrap(torch.serialization, f"{writer}.__exit__", closing)
    if torch.distributed.is_available():
        _wrap_native(meter, torch.distributed.Work, ["wait"])
        _wrap_native(meter, torch.distributed.ProcessGroup, ["monitored_barrier"])
        waits = BackwardWaits(meter)
        _wrap(torch.nn.parallel.DistributedDataParallel, internals.POST_FORWARD, waits.around_post_forward)
        _wrap(torch.autograd, internals.BACKWARD, waits.around_backward)


def wrap_device_waits(meter: Meter, torch: Any) -> None:
    """NCCL puts a blocking collective in the caller's stream, and leaves nothing to call ``wait`` on."""
    if torch.distributed.is_available():
        group = torch.distributed.ProcessGroup
        names = [name for name in vars(group) if name.startswith(_COLLECTIVES)]
        _wrap_native(meter, group, [*names, *internals.GROUP_METHODS])
        for name, paths in internals.WAITING_ON_DEVICE.items():
            _wrap_all(meter, WAIT, paths, sys.modules.get(name))


def _wrap_native(meter: Meter, owner: type, names: Sequence[str]) -> None:
    for name in names:
        _wrap(owner, name, functools.partial(wrappers.timed_native, meter, name))


def _wrap_all(meter: Meter, kind: int, paths: Sequence[str], module: Any) -> None:
    for path in paths:
        _wrap(module, path, functools.partial(wrappers.timed, meter, kind))


def _wrap(owner: Any, path: str, wrapper: Callable[[Function], Function]) -> None:
    """Another version of a library may lack the call. Its time then counts as that of the calls inside it."""
    *classes, name = path.split(".")
    for class_name in classes:
        owner = getattr(owner, class_name, None)
    if callable(plain := getattr(owner, name, None)):
        setattr(owner, name, wrapper(plain))
