"""Whether time and memory grow in proportion to the parameters, the model and the ranks."""

import psutil

from instep.bench import jobs
from instep.bench.figures import Figure, quickest, series
from instep.bench.suites import Findings, allreduce
from instep.bench.suites.steps import LIMIT, STOCK
from instep.protocol.codec import Json

_BYTES_A_LAYER = 2 * 6 * 2048 * 2048 * 4
"""On 2 ranks: weights, two moments, gradients, buckets, and room for laying those out anew."""


def run(setup: jobs.Setup) -> Findings:
    yield from _parameters(setup)
    yield from _layers(setup)
    yield _long_run(setup)
    yield from _ranks(setup)


def _steps(model: str, ways: list[str], seconds: float, rounds: int) -> Json:
    return {"kind": "steps", "model": model, "ways": ways, "seconds": seconds, "rounds": rounds}


def _parameters(setup: jobs.Setup) -> Findings:
    counts = (500, 5000)
    tasks = [
        _steps(f"crumbs:{count}", ["instep", LIMIT, *STOCK], setup.pick(5 + count / 200, 0), 3)
        for count in counts
    ]
    for count, result in zip(counts, jobs.measure(jobs.local("instep", 2), tasks), strict=True):
        times = result["times"]
        added = {way: [a - b for a, b in zip(times[way], times[LIMIT], strict=True)] for way in times}
        name = f"{count:,} small parameters"
        ours, stock = series("instep", times["instep"], 1e3), quickest(times, STOCK, 1e3)
        yield Figure(f"{name}: step", "ms", ours, stock, at_least=1.2 if count == 5000 else None)
        ours, stock = series("instep", added["instep"], 1e6 / count), quickest(added, STOCK, 1e6 / count)
        yield Figure(f"{name}: time added for each", "µs", ours, stock, "ratio")


def _layers(setup: jobs.Setup) -> Findings:
    """Two such models don't fit in memory together, so here each contender has a job to itself."""
    for layers in (6, setup.pick(60, 12)):
        if psutil.virtual_memory().available < layers * _BYTES_A_LAYER:
            yield f"wide with {layers} layers was not measured: it needs {layers * _BYTES_A_LAYER >> 30} GiB."
            continue
        steps, memory = [], []
        for way in ("instep", "tuned DDP"):
            task = _steps(f"wide:{layers}", [way], setup.pick(5, 0), 3)
            [result] = jobs.measure(jobs.local("instep", 2), [task])
            steps.append(series(way, result["times"][way], 1e3 / layers))
            memory.append(series(way, [result["memory"]], 2**-20 / layers / 2))
        yield Figure(f"wide with {layers} layers: step, for each layer", "ms", steps[0], steps[1])
        name = f"wide with {layers} layers: a rank's memory, for each layer"
        yield Figure(name, "MiB", memory[0], memory[1], "ratio", at_most=1.05)


def _long_run(setup: jobs.Setup) -> Figure:
    """Holes in the heap take some dozens of steps to form."""
    count, peaks = setup.pick(400, 3), []
    for way in ("instep", "tuned DDP"):
        task = {"kind": "peak_memory", "model": "wide", "way": way, "count": count}
        [result] = jobs.measure(jobs.local("instep", 2), [task])
        peaks.append(series(way, [result["memory"]], 2**-20 / 2))
    name = f"wide: a rank's memory, at most in {count} steps"
    return Figure(name, "MiB", peaks[0], peaks[1], "ratio", at_most=1.05)


def _ranks(setup: jobs.Setup) -> Findings:
    for nproc in setup.pick((8, 32), (8,)):
        pace = {"seconds": setup.pick(2, 0), "rounds": 3}
        tasks = [_steps("small", ["instep", *STOCK], setup.pick(3, 0), 3)]
        tasks.append({"kind": "all_reduce", "size": allreduce.MIB, "peer": "torch", **pace})
        steps, summed = jobs.measure(jobs.local("instep", nproc), tasks)
        ours, stock = series("instep", steps["times"]["instep"], 1e3), quickest(steps["times"], STOCK, 1e3)
        yield Figure(f"small on {nproc} ranks: step", "ms", ours, stock, at_least=1)
        memory = series("instep", [steps["memory"]], 2**-20 / nproc)
        yield Figure(
            f"small on {nproc} ranks: memory that training adds to a rank", "MiB", memory, None, "value"
        )
        yield allreduce.figure(summed)
