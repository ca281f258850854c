"""Each private part of torch that instep uses does its work on the installed torch. Existing is not enough."""

import ast
import re
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from support.cluster import wait_until
from support.ranks import run_ranks

import instep
from instep.ddp import internals
from instep.runtime import eager
from instep.runtime import internals as runtime_internals
from instep.runtime.backends import private_group, recorded_group
from instep.runtime.members import members_of
from instep.worker import torch_internals
from instep.worker.flight_recorder import FlightRecorder
from instep.worker.hooks import store

RECORDING = {"TORCH_FR_BUFFER_SIZE": "2000"}
HOMES = {"worker/torch_internals.py", "runtime/internals.py", "runtime/eager.py", "ddp/internals.py"}
HOMES |= {"checkpoint/internals.py"}
HOMES |= {f"worker/{package}/internals.py" for package in ("checks", "profiling", "timing")}


def test_private_names_of_torch_stand_in_few_files():
    source = Path(instep.__file__).parent
    users = set()
    for path in source.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            private = isinstance(node, ast.Attribute) and re.fullmatch(r"_[^_].*", node.attr)
            if private and re.match(r"(torch|dist|_?c10d|group|tensor|param)\b", ast.unparse(node.value)):
                users.add(str(path.relative_to(source)))
    assert "ddp/internals.py" in users and users <= HOMES


def test_the_recorder_shows_a_wait_in_a_public_group_and_in_a_private_one():
    def check():
        pair = dist.new_group([0, 2])
        if instep.rank() == 1:
            return None
        instep.barrier(group=pair)  # opens the channel, which takes a collective of the group
        private = recorded_group("mine", members_of(pair, "test"))
        recorder, seen = FlightRecorder(), []
        wait_until(lambda: not recorder.is_waiting(recorder.counters(), 60))
        for group in (pair, private.group):
            if instep.rank() == 2:
                instep.barrier(group=pair)
            work = group.allreduce([torch.ones(3)])
            if instep.rank() == 0:
                assert all(recorder.is_waiting(recorder.counters(), still_s) for still_s in (0, 60))
                seen += [(list(c.ranks), c.op, c.operand) for c in recorder.collectives() if c.unfinished]
                instep.barrier(group=pair)
            work.wait()
            wait_until(lambda: not recorder.is_waiting(recorder.counters(), 60))
        private.close()
        return seen

    seen, *_ = run_ranks(3, check, env=RECORDING)
    assert seen == [([0, 2], "all_reduce", "Float[3]")] * 2


def test_a_running_profiler_shows():
    with torch.autograd.profiler.profile():
        assert runtime_internals.is_profiling()
    assert not runtime_internals.is_profiling()


def test_groups_count_their_collectives_without_a_recorder():
    def check():
        [before] = torch_internals.groups()
        with runtime_internals.watching(dist.group.WORLD) as called:
            assert not called()
            dist.barrier()
            assert called()
        [after] = torch_internals.groups()
        return after.backend, after.ranks, after.issued - before.issued

    assert run_ranks(2, check, env={"TORCH_FR_BUFFER_SIZE": "0"}) == [("gloo", (0, 1), 1)] * 2


def test_nccl_has_a_recorder_that_answers_wherever_torch_has_nccl():
    assert any(source.on_device for source in torch_internals.sources()) or not dist.is_nccl_available()


def test_a_private_group_stays_out_of_torchs_list():
    def check():
        private_group("mine", members_of(None, "test")).allreduce([torch.ones(1)]).wait()
        return len(torch_internals.groups()), dist.new_group().group_name

    assert run_ranks(2, check) == [(1, "1")] * 2


def test_torch_joins_its_store_through_the_function_that_a_forked_rank_replaces():
    def check():
        module, callers = sys.modules["torch.distributed.rendezvous"], []
        plain = module._create_c10d_store

        def spy(*args, **options):
            callers.append(sys._getframe(1).f_globals["__name__"])
            return plain(*args, **options)

        module._create_c10d_store = spy
        store.join_promptly(0)
        dist.init_process_group("gloo")
        return callers

    assert run_ranks(2, check, init=False) == [[store.__name__]] * 2


def test_backward_passes_are_told_apart_and_report_their_end():
    ids, ends = [], []

    def note(_):
        ids.append(internals.backward_id())
        ends.append(internals.running_node() is not None)
        internals.after_backward(lambda: ends.append(threading.current_thread() is threading.main_thread()))

    weights = [torch.ones(1, requires_grad=True) for _ in range(2)]
    for weight in weights:
        weight.register_post_accumulate_grad_hook(note)
    for _ in range(2):
        sum(weights).backward()
    assert ids[0] == ids[1] != ids[2] == ids[3]
    assert ends == [True] * 8
    assert list(map(internals.count_gradient_hooks, [weights[0], torch.ones(1)])) == [1, 0]


def test_changes_and_shared_memory_of_tensors_are_seen():
    tensor = torch.ones(4)
    before = internals.version(tensor)
    assert internals.alone_in_its_memory(tensor)
    view = tensor[:2].add_(1)
    assert internals.version(tensor) > before
    assert not internals.alone_in_its_memory(view)


def test_fused_optimizers_are_known_to_skip_overflows():
    made = (torch.optim.AdamW([torch.ones(1)], fused=fused) for fused in (True, False))
    assert list(map(internals.skips_overflows_itself, made)) == [True, False]


def test_a_hook_is_kept_from_the_compiler_without_a_wrapper():
    def hook():
        pass

    assert eager.never_compiled(hook) is hook
