"""The other end of a control link: questions that await their answers, and a watch on its silence."""

import asyncio
import itertools
import time

from instep.codec import Json
from instep.launcher.link import Link

BEATS_PER_TIMEOUT = 15
# An agent gives up well before the coordinator does, so a node that was cut off is dead before the rest go on.
AGENT_PATIENCE = 0.55
COORDINATOR_PATIENCE = 0.8


class Peer:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.send = link.send
        self._numbers = itertools.count()
        self._questions: dict[int, asyncio.Future[Json | None]] = {}
        self._closed = False
        self._silent_s = 0.0
        self._checked_at = time.monotonic()

    async def ask(self, kind: str, within_s: float | None, **fields: object) -> Json | None:
        if self._closed:
            return None
        number = next(self._numbers)
        answer: asyncio.Future[Json | None] = asyncio.Future()
        self._questions[number] = answer
        self.send(kind, id=number, **fields)
        try:
            return await asyncio.wait_for(answer, within_s)
        except TimeoutError:
            return None
        finally:
            del self._questions[number]

    def reply(self, question: Json, **fields: object) -> None:
        self.send("reply", id=question["id"], **fields)

    async def receive(self) -> Json | None:
        """The next message that is neither a sign of life nor an answer."""
        while (message := await self.link.receive()) is not None:
            if message["type"] == "reply":
                answer = self._questions.get(message.get("id", -1))
                if answer is not None and not answer.done():
                    answer.set_result(message)
            elif message["type"] == "ping":
                self.reply(message)
            elif message["type"] != "beat":
                return message
        self.give_up()
        return None

    def give_up(self) -> None:
        self._closed = True
        for answer in self._questions.values():
            if not answer.done():
                answer.set_result(None)

    def beat(self, interval_s: float, *, suspended: bool) -> float:
        """Send a heartbeat, and tell how long the peer has been silent while this process was awake."""
        if self.link.own_address is None:  # the peer is in this process
            return 0.0
        self.send("beat")
        now = time.monotonic()
        if suspended:
            self._silent_s = 0.0
        elif self.link.heard_at > self._checked_at:
            self._silent_s = min(now - self.link.heard_at, 2 * interval_s)
        else:
            self._silent_s += min(now - self._checked_at, 2 * interval_s)
        self._checked_at = now
        return self._silent_s
