"""From simulated NCCL recorders to the verdict. `tests/gpu` has the same hangs on a real device."""

import dataclasses
import random
import signal
from unittest import mock

import pytest
from support.recorders import Recorder

from instep.diagnosis.evidence import Collective, Error, RankState
from instep.diagnosis.report import describe
from instep.diagnosis.verdict import judge, judge_standstill
from instep.diagnosis.waits import find_deserter, find_standstill
from instep.worker import torch_internals
from instep.worker.flight_recorder import FlightRecorder

both_backends = pytest.mark.parametrize("kind", ["legacy", "hook"])


def looking_at(recorder):
    return mock.patch.multiple(torch_internals, groups=recorder.groups, sources=lambda: [recorder.source])


def job(kind, size=3, timing=False, groups=None):
    groups = groups or {"0": tuple(range(size))}
    mine = [{name: ranks for name, ranks in groups.items() if rank in ranks} for rank in range(size)]
    return [Recorder(kind, own, timing) for own in mine]


def states_of(recorders, **changes):
    """`changes` are fields of the last rank's state."""
    states = []
    for rank, recorder in enumerate(recorders):
        with looking_at(recorder):
            found = tuple(FlightRecorder().collectives())
        states.append(
            RankState(rank, "host", collectives=found, **changes if recorder is recorders[-1] else {})
        )
    return states


def verdict_on(recorders, **changes):
    return judge_standstill(find_standstill(states_of(recorders, **changes)))


def is_waiting(recorder, still_s):
    with looking_at(recorder):
        reader = FlightRecorder()
        return reader.is_waiting(reader.counters(), still_s)


def blindness(recorder):
    with looking_at(recorder):
        reader = FlightRecorder()
        reader.check(reader.counters(), in_collective=False)
        return reader.blind


@both_backends
@pytest.mark.parametrize("before", [0, 5], ids=["first", "later"])
def test_the_rank_that_has_not_called_is_blamed(kind, before):
    ranks = job(kind)
    for recorder in ranks * before:
        recorder.call()
    for recorder in ranks[0], ranks[2]:
        recorder.call(state="started")
        recorder.call(state="scheduled")  # the CPU has run ahead
    verdict = verdict_on(ranks)
    assert (verdict.culprit.rank, verdict.summary) == (1, f"did not reach all_reduce #{before + 1}")
    assert [is_waiting(recorder, 1) for recorder in ranks] == [True, False, True]


@both_backends
@pytest.mark.parametrize(
    "parts", [["all_reduce"] * 2, ["send 0->1", "recv 0<-2"]], ids=["collectives", "p2p"]
)
def test_the_parts_of_a_finished_coalesced_operation_are_no_wait(kind, parts):
    ranks = job(kind)
    for recorder in ranks:
        recorder.coalesce(parts)
    assert find_standstill(states_of(ranks)) is None
    assert not any(is_waiting(recorder, 60) for recorder in ranks)
    for recorder in ranks[:2]:
        recorder.call("broadcast", "started")
    verdict = verdict_on(ranks)
    assert verdict.culprit.rank == 2 and "did not reach broadcast" in verdict.summary


@both_backends
def test_a_batch_of_sends_waits_for_its_peers_alone(kind):
    ranks = job(kind, groups={"0": (0, 1, 2, 3), "stages": (1, 2, 3)}, size=4)
    ranks[1].coalesce(["send 0->2", "recv 0<-2"], "started", "stages")
    assert [state.rank for state in verdict_on(ranks).absent] == [3]


@both_backends
def test_work_that_is_queued_while_the_job_advances_is_no_wait(kind):
    [recorder] = job(kind, size=1)
    recorder.call()
    recorder.call(state="scheduled")
    assert not is_waiting(recorder, 0)
    assert is_waiting(recorder, 1)


@pytest.mark.parametrize("state", ["scheduled", "completed"])
def test_gloos_counters_give_way_to_its_entries_once_they_stand_still(state):
    [recorder] = job("legacy", size=1)
    recorder.source = dataclasses.replace(recorder.source, kind="gloo", on_device=False)
    recorder.call()
    recorder.call(state=state)
    recorder.status["0"]["last_completed_collective"] = 1  # as when the first one's thread writes last
    assert is_waiting(recorder, 5) == (state == "scheduled")


def test_a_collective_that_the_device_has_begun_is_a_wait():
    [recorder] = job("legacy", size=1, timing=True)
    recorder.call(state="started")
    assert is_waiting(recorder, 0)


def test_a_send_is_found_although_its_number_is_below_the_collectives():
    recorder, _ = job("legacy", size=2)
    for _ in range(9):
        recorder.call()
    recorder.call("send 0->1", "started")
    assert is_waiting(recorder, 5)


def test_a_rank_whose_device_has_not_begun_is_blamed():
    ranks = job("legacy", timing=True)
    for rank, recorder in enumerate(ranks):
        recorder.call(state="scheduled" if rank == 1 else "started")
    verdict = verdict_on(ranks)
    assert (verdict.culprit.rank, verdict.kind) == (1, "hang")
    assert verdict.summary == "rank 1 queued all_reduce #1, but earlier work on the device does not finish"


@both_backends
def test_a_stalled_device_is_no_mismatch_and_the_report_names_only_its_group(kind):
    ranks = job(kind, 4, groups={"a": (0, 1), "b": (2, 3), "even": (0, 2), "odd": (1, 3)})
    for rank, recorder in enumerate(ranks):
        recorder.call("all_gather", "completed" if rank < 2 else "scheduled", "ab"[rank // 2])
        recorder.call("all_reduce", "started" if rank < 2 else "scheduled", ("even", "odd")[rank % 2])
    verdict = verdict_on(ranks)
    text = describe(verdict, states_of(ranks), 0, 1.0).text
    assert verdict.kind == "hang" and text.startswith(
        "ranks 2-3 hung after 1s\n  ranks 2-3 are in all_gather #1"
    )
    assert "ranks 0-1 were waiting" in text


@both_backends
def test_a_rank_that_is_still_in_what_the_others_have_finished_is_blamed(kind):
    ranks = job(kind)
    for rank, recorder in enumerate(ranks):
        recorder.call("broadcast", "scheduled" if rank == 2 else "completed")
        recorder.call(state="scheduled")
    assert (verdict_on(ranks).culprit.rank, verdict_on(ranks).kind) == (2, "hang")


@both_backends
def test_groups_that_are_used_in_another_order_are_a_mismatch(kind):
    ranks = job(kind, groups={"0": (0, 1, 2), "1": (0, 1, 2)})
    for rank, recorder in enumerate(ranks):
        for group in "10" if rank == 1 else "01":
            recorder.call(state="scheduled", group=group)
    assert (verdict_on(ranks).culprit.rank, verdict_on(ranks).kind) == (1, "mismatch")


@both_backends
@pytest.mark.parametrize("seed", range(25))
def test_however_far_the_others_have_run_ahead_the_absent_rank_is_blamed(kind, seed):
    rng = random.Random(seed)
    size = rng.randint(2, 6)
    ranks, absent, done = job(kind, size, timing=seed % 2), rng.randrange(size), rng.randrange(6)
    steps = [rng.choice([["all_reduce"], ["broadcast"], ["all_reduce"] * 3]) for _ in range(done + 4)]
    for rank, recorder in enumerate(ranks):
        for index, ops in enumerate(steps[: done if rank == absent else done + rng.randint(1, 4)]):
            state = "completed" if index < done else "started" if index == done else "scheduled"
            recorder.coalesce(ops, state) if len(ops) > 1 else recorder.call(ops[0], state)
    verdict = verdict_on(ranks)
    assert (verdict.kind, [state.rank for state in verdict.absent]) == ("hang", [absent])


@both_backends
def test_a_recorder_with_no_entries_is_noticed_but_not_during_set_up(kind):
    recorder, _ = job(kind, 2)
    recorder.set_up()
    assert not blindness(recorder)
    recorder.call()
    assert not blindness(recorder)
    recorder.entries.clear()
    assert "no entry for nccl" in blindness(recorder)


@both_backends
def test_a_rank_that_closes_its_group_with_an_exception_in_flight_has_failed(kind):
    ranks = job(kind, 2)
    ranks[0].call(state="started")
    error = Error("KeyError: 'id'", "the traceback")
    verdict = verdict_on(ranks, closing=True, error=error)
    assert (verdict.culprit.rank, verdict.kind, verdict.traceback) == (1, "exception", "the traceback")


def test_a_rank_that_is_slow_to_close_before_a_new_group_has_not():
    again = RankState(0, "a", collectives=(Collective("", (), 0, "init_process_group", unfinished=True),))
    slow = RankState(1, "a", closing=True, error=Error("MemoryError", ""))
    assert find_deserter(find_standstill([again, slow])) is None


@pytest.mark.parametrize(
    ("last_words", "blamed"),
    [
        ("Aborting process on rank 0 due to timeout - collective operation timed out", 1),
        ("Aborting process on rank 0 due to error - nccl hit async error: remote process exited", 1),
        ("Aborting process on rank 0 due to error - nccl hit async error: unhandled cuda error", 0),
    ],
)
def test_the_newer_watchdogs_abort_is_read(last_words, blamed):
    ranks = job("hook", 2)
    ranks[0].call(state="started")
    waiting, absent = states_of(ranks)
    aborted = RankState(
        **vars(waiting) | {"exit_code": -signal.SIGABRT, "stderr_tail": f"[E] {last_words}\n"}
    )
    assert judge([aborted, absent]).culprit.rank == blamed


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("Cuda failure 101 'invalid device ordinal'", "--gpu-bind=none"),
        ("Duplicate GPU detected", "--one-gpu"),
    ],
)
def test_the_report_has_the_fix_for_a_hidden_or_shared_gpu(words, fix):
    error = Error("DistBackendError", f"torch.distributed.DistBackendError: NCCL error\nLast error:\n{words}")
    states = [RankState(0, "a", exit_code=1, error=error)]
    assert fix in describe(judge(states), states, 0, 1.0).text
