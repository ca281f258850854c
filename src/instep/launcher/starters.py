"""Starts agents on other hosts, through ssh or srun, and keeps their lifelines.

An agent's standard input carries its orders, the job's secret and the user's variables, and then stays open. Its
end tells the agent that the launcher or the connection is gone.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from instep.codec import encode
from instep.diagnosis import wording
from instep.discovery import network
from instep.launcher.changes import Tasks
from instep.launcher.plan import Local, Nproc, OverSrun, OverSsh, Plan
from instep.launcher.roster import Roster
from instep.launcher.ssh import opening, ssh_argv

_MODULE = "instep.launcher.remote"
_REDIAL_AFTER_S, _SETTLED_AFTER_S = 2.0, 60.0
# It says these on every preemption, and still gives the tasks their time.
_SRUN_CHATTER = ("srun: got SIGCONT", "srun: forcing job termination")


@dataclass(frozen=True)
class Orders:
    plan: Plan
    job: str
    secret: str
    host: str
    addresses: tuple[str, ...]
    port: int
    nproc: Nproc = "default"
    node_rank: int | None = None
    """None under srun, which numbers its tasks itself."""


class Starters:
    def __init__(
        self, plan: Plan, roster: Roster, secret: str, port: int, note: Callable[[str], None]
    ) -> None:
        self._roster, self._note = roster, note
        self._processes: set[asyncio.subprocess.Process] = set()
        self._tasks = Tasks()
        self._closing = False
        placement = plan.placement
        plan = replace(plan, placement=Local())  # a node needs no list of all the others
        orders = Orders(
            plan, roster.quorum.job, secret, network.loopback_id(), tuple(network.own_addresses()), port
        )
        if isinstance(placement, OverSsh):
            roster.replaces_nodes = True
            for index, host in enumerate(placement.hosts):
                slots = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, host.slots))} if host.slots else {}
                own = replace(
                    orders, plan=replace(plan, env=plan.env | slots), nproc=host.nproc, node_rank=index
                )
                argv = ssh_argv(placement.ssh, host, _MODULE)
                self._tasks.start(self._keep_host(host.name, argv, own))
        elif isinstance(placement, OverSrun):
            argv = [*placement.srun, plan.program.python, "-P", "-m", _MODULE]
            self._tasks.start(self._keep_step(argv, replace(orders, nproc=placement.nproc)))

    def forward_input(self, rank: int, typed: bytes) -> None:
        for process in self._processes:
            _write(process, {"rank": rank, "typed": typed.hex()})

    def start_no_more(self) -> None:
        self._closing = True

    async def close(self) -> None:
        self._closing = True
        processes = list(self._processes)
        for process in processes:
            if process.stdin is not None:
                process.stdin.close()
        waits = [asyncio.create_task(process.wait()) for process in processes]
        for ending in ("terminate", "kill"):
            if waits and (await asyncio.wait(waits, timeout=1))[1]:
                for process in processes:
                    with contextlib.suppress(ProcessLookupError):
                        getattr(process, ending)()
        if waits:
            await asyncio.wait(waits, timeout=1)
        self._tasks.cancel()

    async def _keep_host(self, name: str, argv: Sequence[str], orders: Orders) -> None:
        """Start a host's agent, and again whenever it is lost and the job may want it back."""
        roster, index, complained = self._roster, orders.node_rank or 0, False
        has_joined, relapses = False, 0
        while True:
            began = time.monotonic()
            process = await self._start(name, argv, orders)
            if process is None:
                return None
            said: list[str] = []
            over = asyncio.create_task(self._follow(process, said.append))
            over.add_done_callback(lambda _: roster.changes.notify())
            await roster.changes.until(lambda: over.done() or roster.member(index))  # noqa: B023
            if member := roster.member(index):
                has_joined = True
                await roster.changes.until(lambda: over.done() or member.lost)  # noqa: B023
                if not (await asyncio.wait([over], timeout=orders.plan.settings.grace_s + 2))[0]:
                    process.kill()  # over a cut link, ssh would wait for ever
            await over
            if self._closing or (member and member.leaving):
                return None
            reason = f"could not start on {name} (ssh {wording.ending(process.returncode or 0)})"
            reason = "\n  ".join([reason, *said[-6:], *_advice(process.returncode, said)])
            if not has_joined and not roster.quorum.elastic:
                return roster.despair(name, reason)
            if not member and not complained:
                self._note(f"{reason}\n  Trying again until it answers.")
            complained = not member
            # Each return interrupts the job, so a host that keeps failing by itself is asked less and less often.
            if member:
                relapsed = member.resigned and time.monotonic() - began < _SETTLED_AFTER_S
                relapses = relapses + 1 if relapsed else 0
            await asyncio.sleep(_REDIAL_AFTER_S * (2 ** min(relapses, 9) if member else 1))

    async def _keep_step(self, argv: Sequence[str], orders: Orders) -> None:
        if process := await self._start("srun", argv, orders):
            await self._follow(
                process, lambda line: None if self._closing or line in _SRUN_CHATTER else self._note(line)
            )
            self._roster.despair(
                "", f"srun {wording.ending(process.returncode or 0)} before all nodes were there"
            )

    async def _start(
        self, name: str, argv: Sequence[str], orders: Orders
    ) -> asyncio.subprocess.Process | None:
        if self._closing:
            return None
        pipe = asyncio.subprocess.PIPE
        try:
            # In a session of its own, so that Ctrl-C stops the job in good order and not by cutting it off.
            process = await asyncio.create_subprocess_exec(
                *argv, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.STDOUT, start_new_session=True
            )
        except OSError as error:
            self._roster.despair(name, f"can't run {argv[0]}: {error.strerror}")
            return None
        self._processes.add(process)
        if orders.node_rank is not None and process.stdin is not None:
            process.stdin.write(opening(orders.plan.program.python, orders.plan.env))
        _write(process, encode(orders))
        return process

    async def _follow(self, process: asyncio.subprocess.Process, say: Callable[[str], None]) -> None:
        async def listen() -> None:
            with contextlib.suppress(ValueError):
                while process.stdout is not None and (line := await process.stdout.readline()):
                    say(wording.printable(line.decode(errors="replace").strip().removeprefix("instep: ")))

        listening = asyncio.create_task(listen())
        # An ssh that shares its connection leaves a process behind that holds the pipe, which wait() waits for.
        while process.returncode is None:
            await asyncio.wait(
                [listening] if not listening.done() else [asyncio.create_task(process.wait())], timeout=0.5
            )
        await asyncio.wait([listening], timeout=0.2)
        listening.cancel()
        self._processes.discard(process)


def _write(process: asyncio.subprocess.Process, value: object) -> None:
    if process.stdin is not None and not process.stdin.is_closing():
        process.stdin.write(json.dumps(value).encode() + b"\n")


def _advice(exit_code: int | None, said: Sequence[str]) -> list[str]:
    if exit_code == 255:
        return [
            "`ssh HOST true` has to work with no prompt. `instep doctor` with the same hosts checks that."
        ]
    if exit_code == 127 or any("No module named" in line for line in said):
        return ["Every host needs this interpreter, with instep, at the same path."]
    return []
