"""Costs that are far below the noise of a step: each is measured directly, with the step times beside it."""

import os
import statistics

from instep.bench import jobs
from instep.bench.figures import Figure, series
from instep.bench.suites import Findings

_LAUNCHERS = ("instep", "torchrun")


def run(setup: jobs.Setup) -> Findings:
    watched = {"kind": "watched", "model": "cnn", "driver": os.getpid(), "seconds": 2}
    watched["windows"] = setup.pick(3, 1)
    shares, steps = {}, {}
    for launcher in _LAUNCHERS:
        [result] = jobs.measure(jobs.local(launcher, 2), [watched], env=jobs.ALIKE)
        shares[launcher], steps[launcher] = result["times"]["share"], result["times"]["step"]
    ours, theirs = (series(launcher, shares[launcher], 100) for launcher in _LAUNCHERS)
    yield Figure("watching: CPU time as a share of step time", "%", ours, theirs, "value", at_most=1)
    ours, theirs = (series(launcher, steps[launcher], 1e3) for launcher in _LAUNCHERS)
    yield Figure("cnn step while watched", "ms", ours, theirs, "ratio")

    asking = {"kind": "asking", "model": "cnn", "seconds": setup.pick(8, 0), "rounds": 3}
    [result] = jobs.measure(jobs.local("instep", 2), [asking], env=jobs.ALIKE)
    times = result["times"]
    mean, least = (
        series("instep", times[key], 100 / statistics.median(times["not asking"]))
        for key in ("mean", "least")
    )
    yield Figure("should_stop: time in the call as a share of step time", "%", mean, None, "value", at_most=1)
    yield Figure("should_stop: the same on the rank that comes last", "%", least, None, "value")
    ours, theirs = (series(label, times[label], 1e3) for label in ("asking", "not asking"))
    yield Figure("cnn step with should_stop", "ms", ours, theirs, "ratio")
