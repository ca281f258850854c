"""A real ``instep run`` is node 0 and coordinates. The other nodes are simulated, each on a real signed link."""

import asyncio
import contextlib
import os
import resource
import sys
import time
from collections import defaultdict
from dataclasses import replace

from instep.bench import jobs
from instep.bench.figures import Figure, series
from instep.bench.suites import Findings
from instep.codec import Json, encode
from instep.diagnosis.evidence import Collective, Error, Frame, RankState
from instep.errors import InstepError
from instep.launcher import dialing
from instep.launcher.hello import introduce
from instep.launcher.link import Link
from instep.launcher.peer import Peer

_RANKS_A_NODE = 8
_WITHIN_S = 120
_STACK = tuple(Frame("/home/user/train.py", 10 * depth, "train", "loss.backward()") for depth in range(1, 7))
_WAITING = encode(
    RankState(
        0, "", stack=_STACK, collectives=(Collective("0", (), 58, "all_reduce", "", True),), waiting=True
    )
)
_ERROR = Error("KeyError: 'id'", "Traceback (most recent call last):\nKeyError: 'id'")
_FAILED = encode(RankState(0, "", exit_code=1, gone=True, error=_ERROR, stack=_STACK))


def run(setup: jobs.Setup) -> Findings:
    nodes = setup.pick(1000, 100)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 2 * nodes:
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * nodes if hard < 0 else min(hard, 2 * nodes), hard))
    runs = [simulate(nodes) for _ in range(setup.pick(3, 1))]
    for name in runs[0]:
        bound = 5 if name == "both together" and not setup.quick else None
        took = series("instep", [times[name] for times in runs])
        yield Figure(f"{nodes:,} nodes: {name}", "s", took, None, "value", at_most=bound)


def simulate(nodes: int) -> dict[str, float]:
    port, secret = jobs.free_port(), os.urandom(16).hex()
    words = [*jobs.INSTEP, "run", f"--nnodes={nodes}", "--node-rank=0", "-n", "1", "--job-id=bench"]
    words += ["--master-addr=127.0.0.1", f"--master-port={port}", f"--join-timeout={_WITHIN_S}"]
    words += ["-c", sys.executable, "-c", f"import time; time.sleep({_WITHIN_S})"]
    with jobs.Job(words, {"INSTEP_TOKEN": secret}) as job:
        return asyncio.run(_Crowd(nodes, port, secret).play(job))


class _Crowd:
    """All nodes but the first. They call at once, and when all have been started the last one's last rank fails."""

    def __init__(self, nodes: int, port: int, secret: str) -> None:
        self._nodes, self._port, self._secret = nodes, port, secret
        self._hello = introduce("bench", _RANKS_A_NODE)
        self._culprit = (nodes - 1) * _RANKS_A_NODE
        self._peers: dict[int, Peer] = {}
        self._heard: dict[str, dict[int, float]] = defaultdict(dict)
        """When each node first got each kind of message."""

    async def play(self, job: jobs.Job) -> dict[str, float]:
        async with asyncio.timeout(_WITHIN_S):
            (await self._dial(job)).close()  # the clock starts when the coordinator listens
            beating, began = asyncio.create_task(self._beat()), time.perf_counter()
            await asyncio.gather(*(self._be_node(job, rank) for rank in range(1, self._nodes)))
            beating.cancel()
        gathered, told, done = (max(self._heard[kind].values()) for kind in ("start", "end", "finish"))
        return {
            "first call to all started": gathered - began,
            "a failure to all told to stop": told - gathered,
            "both together": told - began,
            "a failure to the report on all": done - gathered,
        }

    async def _dial(self, job: jobs.Job) -> Link:
        while job.process.poll() is None:
            with contextlib.suppress(ConnectionError, TimeoutError):
                return await dialing.dial(["127.0.0.1"], self._port, self._secret)
            await asyncio.sleep(0.02)
        raise job.failure()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(1)
            for peer in self._peers.values():
                peer.send("beat")

    async def _be_node(self, job: jobs.Job, node_rank: int) -> None:
        peer, host = Peer(await self._dial(job)), f"node{node_rank}"
        peer.send("hello", **encode(replace(self._hello, host=host, node_rank=node_rank, instance=host)))
        peer.send("warm")
        self._peers[node_rank] = peer
        ranks = range(0)
        while (message := await peer.receive()) is not None:
            kind = message["type"]
            self._heard[kind].setdefault(node_rank, time.perf_counter())
            if kind == "start":
                ranks = range(message["seat"]["first_rank"], message["seat"]["first_rank"] + _RANKS_A_NODE)
                if len(self._heard["start"]) == self._nodes - 1:
                    last = self._peers[self._nodes - 1]
                    last.send("ended", attempt=0, rank=self._culprit, failed=True, gone=True)
            elif kind == "survey":
                peer.reply(message, ranks=[self._state(rank, host) for rank in ranks])
            elif kind == "end":
                for rank in ranks:
                    peer.send("ended", attempt=0, rank=rank, failed=True, gone=True)
                peer.send("cleared", attempt=0)
            elif kind == "finish":
                await peer.link.flush()
                if (message["report"]["culprit"] or {}).get("rank") != self._culprit:
                    raise InstepError(f"rank {self._culprit} failed, but: {message['report']['text']}")
                return
        raise InstepError(f"the coordinator dropped simulated node {node_rank}")

    def _state(self, rank: int, host: str) -> Json:
        return (_FAILED if rank == self._culprit else _WAITING) | {"rank": rank, "host": host}
