"""The coordinator's list of nodes: who may join, who is still alive, and who is missing."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass

from instep.codec import Json, decode
from instep.diagnosis import wording
from instep.launcher.changes import Changes, Tasks
from instep.launcher.hello import Hello, disagreement
from instep.launcher.link import LARGEST_GREETING, Link, Stranger, WrongSecret
from instep.launcher.peer import BEATS_PER_TIMEOUT, COORDINATOR_PATIENCE, Peer

_GREETING_WITHIN_S = 10.0


@dataclass(frozen=True)
class Quorum:
    job: str
    least: int = 1
    most: int = 1
    host_names: tuple[str, ...] = ()
    """By node rank, where they are known in advance."""

    @property
    def elastic(self) -> bool:
        return self.least < self.most


class Member(Peer):
    def __init__(self, link: Link, hello: Hello) -> None:
        super().__init__(link)
        self.hello = hello
        self.warm = False
        self.leaving = False
        self.resigned = False
        """It gave up because of a fault of its own."""
        self.lost: str | None = None

    @property
    def is_here(self) -> bool:
        """Whether it runs on the coordinator's host."""
        return self.link.own_address == self.link.peer_address or self.link.peer_address == "127.0.0.1"


class Roster:
    def __init__(self, quorum: Quorum, run: str, timeout_s: float, changes: Changes) -> None:
        self.quorum, self._run, self._timeout_s, self.changes = quorum, run, timeout_s, changes
        self.members: list[Member] = []
        """The living ones, in the order that they came."""
        self.suspended = False
        self.misfit: tuple[str, str] | None = None
        """A host of this very job that can't take part, and why."""
        self.hopeless = False
        """Nobody will make up for the misfit."""
        self.replaces_nodes = False
        """A node that is lost may come back."""
        self.take: Callable[[Member, Json], None] = lambda *_: None
        self.note: Callable[[str], None] = lambda _: None
        self.connected = 0
        self._by_rank: dict[int, Member] = {}
        self._said: set[str] = set()
        self._tasks = Tasks()
        self._server: asyncio.Server | None = None
        self._tasks.start(self._watch())

    async def listen(self, listener: socket.socket, secret: str) -> None:
        self._server = await asyncio.start_server(
            lambda reader, writer: self._tasks.start(self._greet(Link(reader, writer), secret)),
            sock=listener,
            backlog=socket.SOMAXCONN,
        )

    def close_door(self) -> None:
        if self._server is not None:
            self._server.close()

    def close(self) -> None:
        self.close_door()
        self._tasks.cancel()
        for member in self.members:
            member.link.abort()

    def broadcast(self, kind: str, **fields: object) -> None:
        for member in self.members:
            member.send(kind, **fields)

    def ready(self) -> list[Member]:
        """Those that could run ranks now, in the order of their node ranks."""
        warm = [member for member in self.members if member.warm and not member.leaving]
        seated = warm[: self.quorum.most]
        ranked = all(member.hello.node_rank is not None for member in seated)
        return sorted(seated, key=lambda member: member.hello.node_rank or 0) if ranked else seated

    def member(self, node_rank: int) -> Member | None:
        return self._by_rank.get(node_rank)

    def missing(self) -> tuple[str, str]:
        """The first missing host, if it has a name, and a phrase for all of them."""
        here = f"{len(self.members)} of {self.quorum.least} here"
        if len(self._by_rank) < len(self.members):
            return "", f"{here} ({', '.join(member.hello.host for member in self.members[:8])})"
        absent = [rank for rank in range(self.quorum.most) if rank not in self._by_rank]
        if names := [self.quorum.host_names[rank] for rank in absent if self.quorum.host_names]:
            return names[0], f"{here}, missing {', '.join(names[:8])}{', ...' if len(names) > 8 else ''}"
        return "", f"{here}, missing node {wording.ranks(absent)}"

    async def _greet(self, link: Link, secret: str) -> None:
        """Until it has proved itself, a connection gets little time and little memory, and changes nothing."""
        try:
            async with asyncio.timeout(_GREETING_WITHIN_S):
                await link.authenticate(secret, calling=False)
                hello = decode(Hello, await link.receive(LARGEST_GREETING))
        except (Stranger, OSError, ValueError) as error:
            if isinstance(error, WrongSecret):
                self._say_once(f"turned away a node at {link.peer_address}: {error}.")
            link.close()
            return
        if any(member.hello.instance == hello.instance for member in self.members):
            link.close()  # our own node 0, checking whether the address leads here
            return
        if twin := self._by_rank.get(
            -1 if hello.node_rank is None or hello.job != self.quorum.job else hello.node_rank
        ):
            # This may be the replacement of a node whose death has not been noticed yet.
            while await twin.ask("ping", self._timeout_s / BEATS_PER_TIMEOUT) is None and not twin.lost:
                link.send("beat")
                await asyncio.sleep(0)
        if reason := self._objection(hello):
            self._say_once(f"turned away a node: {wording.printable(reason)}")
            link.send("refused", reason=reason)
            await link.flush()
        else:
            self.admit(link, hello)

    def _objection(self, hello: Hello) -> str | None:
        job, rank = self.quorum.job, hello.node_rank
        if hello.job != job:
            return (
                f"{hello.host} belongs to job {hello.job!r}, but this port serves job {job!r}."
                " Give each job its own port, and all nodes of a job the same --rdzv-id."
            )
        if self.members and (reason := disagreement(hello, self.members[0].hello)):
            self.misfit = hello.host, reason
            self.changes.notify()
            return reason
        if rank in self._by_rank:
            twin = self._by_rank[rank].hello.host
            return f"{hello.host} and {twin} both have node rank {rank}. Give each node its own --node-rank."
        if rank is not None and not 0 <= rank < self.quorum.most:
            return f"{hello.host} has node rank {rank}, but the job has at most {self.quorum.most} nodes."
        return None if 0 < hello.nproc <= 1 << 16 else f"{hello.host} wants to run {hello.nproc} ranks."

    def admit(self, link: Link, hello: Hello) -> None:
        member = Member(link, hello)
        self.members.append(member)
        if hello.node_rank is not None:
            self._by_rank[hello.node_rank] = member
        member.send("welcome", host=socket.gethostname(), run=self._run)
        if ignored := [rule for rule in hello.rules if rule not in self.members[0].hello.rules]:
            self._say_once(
                f"no effect, since the coordinator on {socket.gethostname()} was started otherwise: "
                f"{wording.printable(', '.join(ignored))}. Give all nodes the same options."
            )
        if len(self.members) > self.quorum.most:
            member.send("note", text=f"the job has its {self.quorum.most} nodes. This one waits for a place.")
        self.connected += 1
        self._tasks.start(self._follow(member))
        self.changes.notify()

    async def _follow(self, member: Member) -> None:
        reason = "its connection closed"
        try:
            while (message := await member.receive()) is not None:
                if message["type"] == "warm":
                    member.warm = True
                elif message["type"] == "leaving":
                    member.resigned = True
                    self.lose(member, str(message["reason"]))
                else:
                    self.take(member, message)
                if message["type"] != "output":
                    self.changes.notify()
        except (LookupError, TypeError, ValueError) as error:
            reason = f"it sent a malformed message ({error!r})"
        self.connected -= 1
        member.link.close()
        self.lose(member, reason)

    def lose_patience(self) -> None:
        """The user wants the job gone now: don't wait long for a node that is cut off."""

        async def check(member: Member) -> None:
            if await member.ask("ping", 1.0) is None:
                self.lose(member, "it did not answer")
                member.link.abort()

        for member in self.members:
            self._tasks.start(check(member))

    def despair(self, host: str, reason: str) -> None:
        self.misfit, self.hopeless, self.replaces_nodes = self.misfit or (host, reason), True, False
        self.changes.notify()

    def lose(self, member: Member, reason: str) -> None:
        if member.lost is None:
            member.lost = reason
            member.give_up()
            self.members.remove(member)
            if member.hello.node_rank is not None:
                del self._by_rank[member.hello.node_rank]
        self.changes.notify()

    async def _watch(self) -> None:
        interval_s = self._timeout_s / BEATS_PER_TIMEOUT
        while True:
            await asyncio.sleep(interval_s)
            for member in list(self.members):
                silent_s = member.beat(interval_s, suspended=self.suspended)
                if silent_s > COORDINATOR_PATIENCE * self._timeout_s:
                    self.lose(member, f"nothing came from it for {wording.duration(silent_s)}")
                    member.link.abort()

    def _say_once(self, text: str) -> None:
        if text not in self._said and len(self._said) < 20:
            self._said.add(text)
            self.note(text)
