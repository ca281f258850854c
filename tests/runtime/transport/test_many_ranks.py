"""What keeps the Gloo channel cheap in a large job."""

import json
import os
import queue
import random
import resource
import signal
import socket
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from support.ranks import run_ranks

import instep
from instep import errors
from instep.runtime import internals
from instep.runtime.members import members_of
from instep.runtime.transport import doubling, gloo, neighbours, open_transport

GLOO = {"INSTEP_SHM": "0"}


def gather_in_threads(frames):
    """What each member got, and the lengths of the messages that it sent."""
    size = len(frames)
    boxes, sent = defaultdict(queue.SimpleQueue), [[] for _ in frames]
    lock = threading.Lock()

    def member(index):
        def trade(message, to, source):
            with lock:
                theirs, own = boxes[index, to], boxes[source, index]
            sent[index].append(len(message))
            theirs.put(message)
            return own.get(timeout=60)

        return doubling.gather(frames[index], index, size, trade)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(member, range(size))), sent


@pytest.mark.parametrize("seed", range(3))
def test_every_member_gets_all_frames_in_order(seed):
    rng = random.Random(seed)
    for size in [*range(1, 10), rng.randrange(10, 70)]:
        length = rng.choice([1, 7, 384])
        frames = [rng.randbytes(length) for _ in range(size)]
        assert gather_in_threads(frames)[0] == [b"".join(frames)] * size


def test_300_equal_frames_take_nine_messages_of_one_packet():
    frame = random.Random(0).randbytes(100).ljust(384)
    _, sent = gather_in_threads([frame] * 300)
    assert {len(lengths) for lengths in sent} == {9}
    assert max(map(max, sent)) <= 1200


def test_a_job_of_nine_trains_and_notices_a_mismatch():
    def check():
        rank, size = instep.rank(), instep.world_size()
        rounds, gather = [], doubling.gather
        doubling.gather = lambda *args: rounds.append(args) or gather(*args)
        assert instep.all_gather_object("x" * 100 * rank) == ["x" * 100 * other for other in range(size)]
        model = instep.replicate(torch.nn.Linear(1, 1))
        rounds.clear()
        with instep.accumulate(model, [torch.full((1,), float(rank))]) as window:
            for x in window:
                window.backward(model(x).sum(), weight=rank)
        assert rounds
        expected = sum(other**2 for other in range(size)) / sum(range(size))
        assert model.weight.grad.item() == pytest.approx(expected)
        with pytest.raises(errors.Mismatch, match=r"rank 0 is in backward.*rank 6 is in barrier"):
            instep.barrier() if rank == 6 else model(x).sum().backward()

    run_ranks(9, check, env=GLOO)


def test_while_it_waits_a_rank_runs_handlers_times_out_and_notices_a_death():
    def check():
        store, quiet = dist.group.WORLD.get_group_store(), open_transport("quiet")
        instep.barrier()
        if instep.rank() == 1:
            store.wait(["handled"])
            instep.barrier()
            store.wait(["timed out"])
            os.kill(os.getpid(), signal.SIGKILL)
        signal.signal(signal.SIGUSR1, lambda *_: store.set("handled", ""))
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        instep.barrier()
        quiet.timeout_s = 0.2
        with pytest.raises(errors.CollectiveTimeout, match="barrier"):
            quiet.barrier()
        store.set("timed out", "")
        with pytest.raises(errors.PeerLost):
            instep.barrier()

    run_ranks(2, check, env=GLOO, may_die=[1])


def test_frames_leave_gloo_alone():
    def check():
        transport = open_transport("frames")
        before = internals.issued(transport._group)
        assert transport.all_gather_object(instep.rank()) == [0, 1, 2]
        return internals.issued(transport._group) - before, transport.channel.entered

    assert run_ranks(3, check, env=GLOO) == [(0, 2)] * 3


def test_all_learn_of_a_death_although_few_are_its_neighbours_and_a_child_holds_none_of_its_connections():
    def check():
        store = dist.group.WORLD.get_group_store()
        instep.barrier()
        if instep.rank() == 5:
            if not os.fork():
                sockets = len(psutil.Process().net_connections("tcp"))
                os._exit(sockets)
            own = len(psutil.Process().net_connections("tcp"))
            store.set("closed in the child", str(own - os.waitstatus_to_exitcode(os.wait()[1])))
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(errors.PeerLost):
            instep.barrier()
        store.set(f"knows {instep.rank()}", "")
        store.wait([f"knows {rank}" for rank in range(5)])  # so no exit is what told them
        if instep.rank() == 0:
            assert store.get("closed in the child") == b"6"
            store.wait([f"done {rank}" for rank in range(1, 5)])
        else:
            store.set(f"done {instep.rank()}", "")

    run_ranks(6, check, env=GLOO, may_die=[5])


@pytest.mark.parametrize("fault", ["no address", "TLS", "refused"])
def test_all_stay_with_gloo_if_one_cannot_connect(fault):
    def check():
        neighbours._CONNECT_S = 3600  # nobody may wait for a call that has failed
        transport = gloo.GlooTransport("few", members_of(None, "test"), None, "test")
        if instep.rank() == 1 and fault == "refused":
            socket.create_connection = mock.Mock(side_effect=ConnectionRefusedError)
        elif instep.rank() == 1:
            os.environ |= (
                {"GLOO_DEVICE_TRANSPORT": "TCP_TLS"} if fault == "TLS" else {"GLOO_SOCKET_IFNAME": "none"}
            )
        transport.connect_neighbours("test")
        before = internals.issued(transport._group)
        assert transport.all_gather_object(instep.rank()) == [0, 1, 2]
        return internals.issued(transport._group) - before

    assert run_ranks(3, check, env=GLOO) == [1] * 3


def test_neighbours_turn_a_stranger_away_and_trade_more_than_their_buffers_hold(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    table, meeting, strangers = [b""] * 2, threading.Barrier(2, timeout=60), []
    messages = [random.Random(seed).randbytes(16 << 20) for seed in range(2)]

    def member(index):
        def gather(payload):
            if payload.startswith(b"["):
                strangers.append(stranger := socket.create_connection(tuple(json.loads(payload)[:2])))
                stranger.sendall(b"x" * 20)
            meeting.wait()
            table[index] = payload
            meeting.wait()
            return list(table)

        mine = neighbours.connect(index, 2, gather)
        return [mine.trade(message, 1 - index, 1 - index, 60) for message in (messages[index], b"", b"last")]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(member, range(2))) == [[messages[1 - index], b"", b"last"] for index in range(2)]
    for stranger in strangers:
        with stranger:
            assert stranger.recv(1) == b""


def test_a_rank_raises_its_limit_of_open_files_only_when_a_group_needs_it():
    def check():
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limits[1]))
        instep.barrier()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 1000
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 2, limits[1]))
        assert open_transport("more").all_gather_object(instep.rank()) == [0, 1, 2]

    run_ranks(3, check, env=GLOO)
