"""The agent's handle on its keeper, the process that is the ranks' template and parent."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Awaitable, Callable

import psutil

from instep.codec import Json
from instep.errors import UsageError
from instep.launcher import tree
from instep.launcher.capture import FRAME, STDERR, Piece
from instep.launcher.changes import Tasks
from instep.launcher.console import NO_RANK
from instep.launcher.plan import Plan
from instep.worker import linux
from instep.worker.entry import python_command

Show = Callable[[int, int, int, bytes], Awaitable[None]]


class Template:
    def __init__(self, plan: Plan, env: dict[str, str], agent_address: str, stdin: int | None) -> None:
        self._plan, self._env, self._stdin = plan, env, stdin
        self._tasks = Tasks()
        self._writer: asyncio.StreamWriter | None = None
        self._drained, self._heard = asyncio.Event(), asyncio.Event()
        self.temp_folder = _make_temp_folder()
        self._config: Json = {
            "kind": plan.program.kind,
            "target": plan.program.target,
            "start_method": plan.settings.start_method,
            "preload": plan.settings.preload,
            "grace_s": plan.settings.grace_s,
            "agent": agent_address,
            "launcher": os.getpid(),
            "temp_folder": self.temp_folder,
            "stop_at": None,
        }
        # A shell that ran us by exec may have left us children, such as the tee of a process substitution.
        self._not_ours = [child.pid for child in psutil.Process().children()]
        linux.adopt_orphans()
        self._spawn()

    def _spawn(self) -> None:
        program = self._plan.program
        self._control, control = socket.socketpair()
        self._screen, screen = socket.socketpair()
        passed = control.fileno(), screen.fileno()
        # The program's own words are there only for ps, where forked ranks show the keeper's command line.
        command = [
            *python_command(program.python, "instep.launcher.keeper"),
            *map(str, passed),
            program.target,
        ]
        with control, screen:
            try:
                self._process = subprocess.Popen(
                    command,
                    cwd=program.cwd,
                    env=self._env,
                    stdin=self._stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=passed,
                    start_new_session=True,
                )
            except OSError as error:
                shutil.rmtree(self.temp_folder, ignore_errors=True)
                raise UsageError(
                    f"Can't start the ranks on {socket.gethostname()}: {error.filename}: {error.strerror}."
                    " The working folder and the interpreter must have the same path on every host."
                ) from None
        self._control.sendall(json.dumps(self._config).encode() + b"\n")

    def tell(self, kind: str, **fields: object) -> None:
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(json.dumps({"type": kind, **fields}).encode() + b"\n")

    async def follow(self, take: Callable[[Json], None], show: Show) -> None:
        """Hand on the keeper's messages and the ranks' output, until the keeper is gone."""
        while True:
            self._drained = asyncio.Event()
            self._tasks.start(self._pump(show, self._drained))
            reader, self._writer = await asyncio.open_connection(sock=self._control, limit=1 << 24)
            message: Json = {"type": None}
            with contextlib.suppress(OSError, ValueError):
                while line := await reader.readline():
                    message = json.loads(line)
                    self._heard.set()
                    take(message)
            self._writer.close()
            if message["type"] != "tainted":
                return
            self._process.wait()
            self._config["stop_at"] = message["step"], message["reason"]
            self._spawn()

    async def _pump(self, show: Show, drained: asyncio.Event) -> None:
        own_output = asyncio.StreamReader()
        pipe, screen = self._process.stdout, self._screen
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(own_output), pipe)
        frames, connection = await asyncio.open_connection(sock=screen, limit=1 << 19)

        async def show_own_output() -> None:
            while text := await own_output.read(1 << 16):
                await show(NO_RANK, STDERR, Piece.LINES, text)

        importing = asyncio.create_task(show_own_output())
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    rank, stream, piece, length = FRAME.unpack(await frames.readexactly(FRAME.size))
                    await show(rank, stream, piece, await frames.readexactly(length))
            await asyncio.wait([importing], timeout=0.5)
        finally:
            importing.cancel()
            transport.close()
            connection.close()
            drained.set()

    async def responds(self, within_s: float) -> bool:
        self._heard.clear()
        self.tell("ping")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._heard.wait(), within_s)
        return self._heard.is_set()

    async def drained(self) -> None:
        await self._drained.wait()

    def kill(self) -> None:
        self._process.kill()

    def reap(self) -> None:
        """As a container's first process we inherit every orphan in it."""
        if os.getpid() == 1:
            tree.reap()

    async def sweep(self) -> list[str]:
        """End the keeper and, if it was killed before it could, all that it guarded. Returns what survives."""
        self._tasks.cancel()
        killing = tree.Killing()
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(signal.SIGKILL)
        while left := [p for p in tree.descendants(self._not_ours) if p.pid != self._process.pid]:
            if not killing.press(left):
                break
            await asyncio.sleep(0.01)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(tree.KILL_WAIT_S)
        tree.reap()
        shutil.rmtree(self.temp_folder, ignore_errors=True)
        return tree.describe_unkillable(left)


def _make_temp_folder() -> str:
    """Short, since the paths of the sockets in it may have no more than about 100 bytes."""
    try:
        return tempfile.mkdtemp(prefix="instep-", dir=None if len(tempfile.gettempdir()) < 60 else "/tmp")
    except OSError:
        return ""
