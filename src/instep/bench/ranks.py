"""The program of a measured job. It carries out the tasks in its argument, and rank 0 prints the results."""

import functools
import gc
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from unittest import mock

import psutil
import torch
import torch.distributed as dist

import instep
from instep.bench import usage
from instep.bench.checkpoints import memory as checkpoint_memory
from instep.bench.checkpoints import snapshots
from instep.bench.checkpoints import speed as checkpoint_speed
from instep.bench.jobs import MARK
from instep.bench.race import Call, race
from instep.bench.suites.sweep import CARRIERS
from instep.bench.trainers import Trainer, workload
from instep.ddp import allocator
from instep.protocol.codec import Json
from instep.runtime.transport import shared_transport

_SAMPLES_A_LINE = 100
_SETTLE_S = 5.0
"""A rank is watched more closely in its first seconds."""


def steps(model: str, ways: list[str], seconds: float, rounds: int) -> Json:
    """`memory` is what the first way added, over all ranks. Later ways reuse memory that it has freed."""
    work, process = workload(model), psutil.Process()
    instep.barrier()
    before = usage.memory_bytes(process)
    instep.barrier()
    trainers = {ways[0]: Trainer(work, ways[0])}
    instep.barrier()
    memory = sum(instep.all_gather_object(usage.memory_bytes(process) - before))
    trainers |= {way: Trainer(work, way) for way in ways[1:]}
    times = race({way: trainer.step for way, trainer in trainers.items()}, seconds, rounds)
    states = {way: max(instep.all_gather_object(one.optimizer_bytes())) for way, one in trainers.items()}
    return {"times": times, "memory": memory, "optimizer_bytes": states}


def peak_memory(model: str, way: str, count: int) -> Json:
    """The most that the ranks together have added at the end of any step."""
    process = psutil.Process()
    instep.barrier()
    before = usage.memory_bytes(process)
    instep.barrier()
    trainer, added = Trainer(workload(model), way), []
    for _ in range(count):
        trainer.step()
        added.append(usage.memory_bytes(process) - before)
    return {"times": {}, "memory": max(map(sum, zip(*instep.all_gather_object(added), strict=True)))}


def all_reduce(size: int, peer: str, seconds: float, rounds: int) -> Json:
    tensor = torch.ones(size // 4, device=instep.device())
    if not bool((instep.all_reduce(tensor) == instep.world_size()).all()):
        raise instep.InstepError(f"An all-reduce of {size} bytes gave a wrong sum.")
    tensor.zero_()
    calls: dict[str, Call] = {"instep": lambda: instep.all_reduce(tensor)}
    if peer == "mpi":
        from mpi4py import MPI

        result, reduce = torch.zeros_like(tensor), MPI.COMM_WORLD.Allreduce
        given, taken = ([MPI.buffer.fromaddress(t.data_ptr(), size), MPI.FLOAT] for t in (tensor, result))
        calls["Open MPI in place"] = lambda: reduce(MPI.IN_PLACE, given)
        calls["Open MPI"] = lambda: reduce(given, taken)
    else:
        calls["NCCL" if "nccl" in dist.get_backend() and tensor.is_cuda else "Gloo"] = lambda: (
            dist.all_reduce(tensor)
        )
    return {"times": race(calls, seconds, rounds)}


def asking(model: str, seconds: float, rounds: int) -> Json:
    """Steps with and without ``should_stop``, and the time inside the call, waiting for the others included."""
    trainer = Trainer(workload(model), "instep")
    inside: list[float] = []

    def step_and_ask() -> None:
        trainer.step()
        start = time.perf_counter()
        if instep.should_stop():
            sys.exit(instep.STOPPED)
        inside.append(time.perf_counter() - start)

    step_and_ask()
    inside.clear()
    times = race({"asking": step_and_ask, "not asking": trainer.step}, seconds, rounds)
    calls = list(zip(*instep.all_gather_object(inside), strict=True))
    return {"times": times | {"mean": list(map(statistics.fmean, calls)), "least": list(map(min, calls))}}


def watched(model: str, driver: int, windows: int, seconds: float) -> Json:
    """Steps, and the CPU time that the launcher's processes and its thread in each rank use meanwhile."""
    trainer = Trainer(workload(model), "instep")
    ranks = instep.all_gather_object(os.getpid())
    family = psutil.Process(driver).children(recursive=True) if instep.is_main() else []
    watchers = [process for process in family if process.pid not in ranks]
    monitors = functools.partial(usage.thread_cpu_s, "instep.worker.monitor")
    if "INSTEP_RUN" in os.environ and not monitors():
        raise instep.InstepError("The launcher's thread was not found in this rank, so its cost is unknown.")
    race({"step": trainer.step}, _SETTLE_S if monitors() else 0, 1)
    times: dict[str, list[float]] = {"step": [], "share": []}
    for _ in range(windows):
        start, before_s = time.perf_counter(), sum(monitors()) + sum(map(usage.cpu_s, watchers))
        times["step"] += race({"step": trainer.step}, seconds, 1)["step"]
        used_s = sum(monitors()) + sum(map(usage.cpu_s, watchers)) - before_s
        times["share"].append(sum(instep.all_gather_object(used_s)) / (time.perf_counter() - start))
    return {"times": times}


def sweep(model: str, batch_sizes: list[int], backends: list[str], seconds: float, rounds: int) -> Json:
    """The first 1, 2, 4, ... ranks train while the rest wait, so that all sizes of job can take turns."""
    work, world, on_gpu = workload(model), instep.world_size(), instep.device().type == "cuda"
    usable = ("nccl", "gloo") if "nccl" in dist.get_backend() else ("gloo",) if on_gpu else ("shm", "gloo")
    wanted = backends or usable
    trainers = {"1//instep": Trainer(work, "no communication") if instep.is_main() else None}
    for size in sorted({world} | {1 << power for power in range(1, world.bit_length())}):
        inside = instep.rank() < size
        for backend in (name for name in usable if name in wanted):
            carrier = CARRIERS[backend]
            group = dist.new_group(list(range(size)), backend=carrier)
            with mock.patch.dict(os.environ, {"INSTEP_SHM": "0"} if backend == "gloo" else {}):
                shared = inside and shared_transport("bench", group).in_shared_memory
                if backend == "shm" and not instep.broadcast_object(shared):
                    continue
                for name, way in ((backend, "instep"), (carrier, "DDP"), (carrier, "tuned DDP")):
                    if (key := f"{size}/{name}/{way}") not in trainers:
                        trainers[key] = Trainer(work, way, group) if inside else None
    times: dict[str, list[float]] = {}
    missing = [name for name in wanted if not any(key.endswith(f"/{name}/instep") for key in trainers)]
    if len(missing) == len(wanted):
        return {"times": times, "missing": missing}
    for batch in batch_sizes or sorted({max(1, work.batch_size // 4), work.batch_size, work.batch_size * 4}):
        for trainer in filter(None, trainers.values()):
            trainer.take_batch(batch)
            trainer.step()
        calls = {f"{batch}/{key}": one.step if one else lambda: None for key, one in trainers.items()}
        times |= race(calls, seconds, rounds)
    return {"times": times, "missing": missing}


_TASKS: dict[str, Callable[..., Json]] = {
    "steps": steps,
    "peak_memory": peak_memory,
    "all_reduce": all_reduce,
    "asking": asking,
    "watched": watched,
    "sweep": sweep,
    "checkpoint_times": checkpoint_speed.times,
    "checkpoint_memory": checkpoint_memory.of_node,
    "checkpoint_shards": checkpoint_memory.of_shards,
    "checkpoint_growth": checkpoint_memory.growth,
    "snapshot_cost": snapshots.cost,
}


def _tell(record: Json) -> None:
    if instep.is_main():
        print(MARK + json.dumps(record), flush=True)


def main(order: Json) -> None:
    instep.init(device="cpu" if order["cpu"] else None, timeout=900)
    if instep.world_size() == 1:
        raise instep.InstepError("The benchmark needs at least 2 ranks. Give more with -n or --hosts.")
    if order["tasks"][0]["kind"] != "peak_memory":  # there it would cost stock DDP memory
        allocator.keep_freed_memory()  # replicate would do this, and only later contenders would gain from it
    device = instep.device()
    place = {
        "ranks": instep.world_size(),
        "nodes": len(set(instep.all_gather_object(instep.node_rank()))),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "shared_memory": device.type == "cpu" and shared_transport("bench").in_shared_memory,
    }
    for task in order["tasks"]:
        result = _TASKS[task.pop("kind")](**task)
        for label, samples in result.pop("times").items():
            for start in range(0, len(samples), _SAMPLES_A_LINE):  # the launcher breaks very long lines
                _tell({"label": label, "samples": samples[start : start + _SAMPLES_A_LINE]})
        _tell(result | {"place": place})
        gc.collect()
    instep.barrier()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
