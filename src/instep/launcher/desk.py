"""Serves a job's local socket: the ranks' probes, and the owner's ``instep status``, ``stacks`` and ``stop``."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable

from instep.codec import Json
from instep.launcher import door
from instep.launcher.changes import Tasks

Answer = Callable[[str], Awaitable[Json]]
Welcome = Callable[[Json, asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class Desk:
    def __init__(self) -> None:
        self._listener, self.address = door.listen()
        self._tasks = Tasks()
        self.answer: Answer | None = None
        self.welcome_rank: Welcome | None = None

    async def open(self) -> None:
        self._server = await asyncio.start_unix_server(
            lambda reader, writer: self._tasks.start(self._serve(reader, writer)),
            sock=self._listener,
            limit=1 << 22,
            backlog=4096,
        )

    def close(self) -> None:
        self._server.close()
        self._tasks.cancel()
        door.remove(self.address)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            if not door.is_owner(writer.get_extra_info("socket")):
                return
            try:
                hello = json.loads(await reader.readline())
                role = hello["as"]
            except (OSError, ValueError, LookupError, TypeError):
                return
            if role != "owner":
                if self.welcome_rank is not None:
                    await self.welcome_rank(hello, reader, writer)
            elif hello.get("request") == "wait":
                await asyncio.Event().wait()  # the connection closes when the job is over
            elif self.answer is not None:
                writer.write(json.dumps(await self.answer(str(hello.get("request")))).encode() + b"\n")
                with contextlib.suppress(OSError):
                    await writer.drain()
