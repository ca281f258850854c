"""The parent of a node's ranks: their warm template, the drain of their output, and their guardian.

It runs in a session of its own and takes no notice of signals, so it outlives a launcher that is killed, alone
or with its process group. The end of the launcher's socket then makes it end the ranks. As a subreaper it
inherits every orphan, so "no children" means that nothing is left. It has one thread, which keeps forking safe.
"""

import contextlib
import json
import math
import os
import select
import shutil
import signal
import socket
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from instep.launcher import tree
from instep.launcher.backlog import Backlog
from instep.launcher.capture import LOG_ONLY, STDERR, STDOUT, Capture
from instep.worker import linux, start

Json = dict[str, Any]
_TICK_S = 0.1


@dataclass
class _Ending:
    kill_at: float
    grace_s: float
    """What is left gets this long once the ranks are gone."""
    wrapped: bool
    told: set[int] = field(default_factory=set)
    killing: tree.Killing | None = None


class Keeper:
    def __init__(self, control: socket.socket, screen: socket.socket, config: Json) -> None:
        self._control, self._screen = Backlog(control), Backlog(screen)
        self._config = config
        self._requests = b""
        self._captures: dict[int, Capture] = {}
        self._living: dict[int, int] = {}  # process id -> rank
        self._groups: list[int] = []
        self._ending: _Ending | None = None
        self._has_children = self._orphaned = self._quitting = False
        self._ticked_at = 0.0
        self._wakeups = socket.socketpair()

    def send(self, kind: str, **fields: object) -> None:
        self._control.put(json.dumps({"type": kind, **fields}).encode() + b"\n")
        self._control.send()

    def serve(self) -> start.Rank | None:
        """Returns in each new rank's process with its place, and in the keeper with None when all is over."""
        for end in self._wakeups:
            end.setblocking(False)
        signal.set_wakeup_fd(self._wakeups[1].fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while not (self._quitting and self._ending is None and self._screen.empty):
            ready = self._wait()
            for capture in self._captures.values():
                if not ready.isdisjoint(capture.readers):
                    capture.read()
            if self._wakeups[0].fileno() in ready:
                self._wakeups[0].recv(4096)
                self._reap()
            if self._control.reader.fileno() in ready:
                for request in self._receive():
                    if rank := self._obey(request):
                        return rank
            self._press_on()
            if (now := time.monotonic()) - self._ticked_at >= _TICK_S:
                self._ticked_at = now
                for capture in self._captures.values():
                    capture.tick(now)
            self._screen.send()
            self._control.send()
        return None

    def _wait(self) -> set[int]:
        poller = select.poll()  # epoll's state would be shared with the forked ranks
        poller.register(self._wakeups[0], select.POLLIN)
        if not self._orphaned:
            poller.register(
                self._control.reader, select.POLLIN | (0 if self._control.empty else select.POLLOUT)
            )
        if not self._screen.empty:
            poller.register(self._screen.reader, select.POLLOUT)
        for capture in self._captures.values():
            for reader in capture.readers:
                poller.register(reader, select.POLLIN)
        busy = self._ending is not None or not all(capture.idle for capture in self._captures.values())
        return {descriptor for descriptor, _ in poller.poll(_TICK_S * 500 if busy else None)}

    def _receive(self) -> list[Json]:
        try:
            received = self._control.reader.recv(1 << 20)
        except BlockingIOError:
            return []
        except OSError:
            received = b""
        if not received:
            self._orphaned = self._quitting = True
            self._control.abandon()
            self._screen.abandon()
            return [{"type": "end", "signal": signal.SIGTERM, "within_s": self._config["grace_s"]}]
        *lines, self._requests = (self._requests + received).split(b"\n")
        return [json.loads(line) for line in lines]

    def _obey(self, request: Json) -> start.Rank | None:
        match request["type"]:
            case "start":
                return self._start(request)
            case "signal":
                self._signal_ranks(request["signal"])
            case "signal_all":
                tree.send(tree.descendants(), request["signal"])
            case "end":
                self._end(request["signal"], request["within_s"], request.get("sparing", ()))
            case "tail" if request["rank"] in self._captures:
                self.send("tail", rank=request["rank"], tail=self._captures[request["rank"]].last_words())
            case "ping":
                self.send("pong")
            case "quit":
                self._quitting = True
        return None

    def _start(self, request: Json) -> start.Rank | None:
        self._screen.folder = request["folder"]
        keeper = os.getpid()
        for place in request["ranks"]:
            try:
                capture = Capture(place["rank"], place["paths"], place["shown"], self._screen, self._warn)
                self._captures[place["rank"]] = capture
                pid = os.fork()
            except OSError as error:
                self.send(
                    "exited", rank=place["rank"], code=1, tail=f"The rank could not be started: {error}"
                )
                continue
            if pid == 0:
                self._leave_to_keeper()
                writers = capture.writers
                return start.Rank(
                    place, request["attempt"], keeper, *map(writers.get, (STDOUT, STDERR, LOG_ONLY))
                )
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # the rank does so too: whoever is first
            capture.close_writers()
            self._living[pid] = place["rank"]
            self._groups.append(pid)
            self._has_children = True
        self.send("started", pids=[[rank, pid] for pid, rank in self._living.items()])
        return None

    def _leave_to_keeper(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        held: list[socket.socket | Backlog | Capture] = [*self._wakeups, self._control, self._screen]
        for resource in (*held, *self._captures.values()):
            resource.close()

    def _warn(self, text: str) -> None:
        self.send("note", text=text)

    def _reap(self) -> None:
        ended, self._has_children = tree.reap()
        for pid, code in ended:
            if (rank := self._living.pop(pid, None)) is not None:
                self.send("exited", rank=rank, code=code, tail=self._captures[rank].last_words())

    def _signal_ranks(self, number: int, sparing: Any = ()) -> None:
        """Only Ctrl-C goes to a rank's children too. A stop signal would kill the loader that a save needs."""
        for pid, rank in self._living.items():
            if rank not in sparing:
                with contextlib.suppress(OSError):
                    (os.killpg if number == signal.SIGINT else os.kill)(pid, number)
                    os.killpg(pid, signal.SIGCONT)

    def _end(self, number: int | None, within_s: float, sparing: Any) -> None:
        if number is not None:
            self._signal_ranks(number, sparing)
        kill_at = min(time.monotonic() + within_s, self._ending.kill_at if self._ending else math.inf)
        grace_s = 0 if number == signal.SIGKILL else self._config["grace_s"]
        # A wrapper script dies of the signal at once, and then its child is the one that needs time to save.
        wrapped = self._config["kind"] == "command" and within_s > grace_s > 0
        self._ending = self._ending or _Ending(kill_at, grace_s, wrapped)
        self._ending.kill_at = kill_at

    def _press_on(self) -> None:
        """Take the ending one step further: SIGTERM for what the ranks left, then SIGKILL, then giving up."""
        if (ending := self._ending) is None:
            return
        now = time.monotonic()
        if not self._living and not ending.wrapped:
            ending.kill_at = min(ending.kill_at, now + ending.grace_s)
        if not self._has_children:
            self._clear([])
        elif now >= ending.kill_at:
            ending.killing = ending.killing or tree.Killing()
            if not ending.killing.press(left := tree.descendants()):
                self._clear(tree.describe_unkillable(left))
        elif (late := now >= ending.kill_at - ending.grace_s / 2) or not self._living:
            left = tree.descendants(only_children=ending.wrapped and not late)
            fresh = [p for p in left if p.pid not in ending.told and p.pid not in self._living]
            ending.told.update(process.pid for process in fresh)
            tree.send((process for process in fresh if not tree.is_janitor(process)), signal.SIGTERM)

    def _clear(self, unkillable: list[str]) -> None:
        if sys.platform != "linux":  # orphans went to init; their process groups are all that leads to them
            for group in self._groups:
                with contextlib.suppress(OSError):
                    os.killpg(group, signal.SIGKILL)
        for capture in self._captures.values():
            capture.finish()
        self._captures, self._living, self._groups, self._ending = {}, {}, [], None
        self.send("cleared", unkillable=unkillable)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, start.LAUNCHER_SIGNALS)
    control, screen = (socket.socket(fileno=int(word)) for word in sys.argv[1:3])
    for connection in (control, screen):
        connection.set_inheritable(False)
    with control.makefile("rb", buffering=0) as first_line:
        config = json.loads(first_line.readline() or "null")
    if config is None:
        return
    linux.adopt_orphans()
    keeper = Keeper(control, screen, config)
    # Imports take seconds in which no socket is watched. There is nothing to guard yet, so just go along.
    linux.die_with_parent(config["launcher"])
    try:
        template = start.prepare(config)
    except start.Tainted as tainted:
        keeper.send("tainted", step=tainted.step, reason=str(tainted))
        os._exit(0)
    linux.outlive_parent()
    keeper.send("warm", method=template.method, reason=template.reason, warning=template.warning)
    if rank := keeper.serve():
        start.become(rank, template, config)
    shutil.rmtree(config["temp_folder"], ignore_errors=True)
    os._exit(0)  # finalising torch would take half a second
