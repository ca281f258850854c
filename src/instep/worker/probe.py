"""A thread in each rank that keeps the launcher informed, and answers its questions."""

import _thread
import atexit
import contextlib
import faulthandler
import json
import os
import select
import signal
import socket
import threading

from instep import activity
from instep.worker import crashes
from instep.worker.observe import Json, Observer

_QUICK_PULSE_S, _STEADY_PULSE_S = 0.25, 1.0
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGURG + 3) - 3
"""Makes faulthandler dump the stacks, which works even while the GIL is held."""


def _connect(address: str, hello: Json) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    connection.sendall(json.dumps(hello).encode() + b"\n")
    return connection


class Probe:
    def __init__(self, address: str, attempt: int, rank: int, watched: dict[str, str | None]) -> None:
        self._socket = _connect(address, {"as": "probe", "attempt": attempt, "rank": rank})
        self._dumps = _connect(address, {"as": "dumps", "attempt": attempt, "rank": rank})
        self._observer = Observer()
        self._watched = dict(watched)
        self._lock = threading.RLock()
        self._active = True
        self._pulses = 0
        self._environment: dict[bytes, bytes] = {}
        self.uncaught: BaseException | None = None
        """Set while sys.excepthook runs, when Python no longer counts the exception as being handled."""
        self.has_terminal = threading.Event()

    def start(self) -> None:
        crashes.dump_to(self._dumps.fileno())
        faulthandler.register(STACK_SIGNAL, self._dumps.fileno())
        os.register_at_fork(after_in_child=self._leave_to_parent)
        atexit.register(self._finish)
        # The thread inherits the mask, so signals keep going to the script. A bare thread stays out of
        # threading.enumerate(), where a script that joins every thread would find it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        running = threading.Event()
        _thread.start_new_thread(self._serve, (running,))
        running.wait()  # faulthandler gives up on a thread that has not begun
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @property
    def active(self) -> bool:
        return self._active

    def send(self, kind: str, **fields: object) -> None:
        if not self._active:
            return
        with self._lock:
            try:
                line = json.dumps({"type": kind, **fields}).encode() + b"\n"
                self._socket.sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))
            except OSError:
                self._active = False

    def script_ended(self, exit_code: int, error: BaseException | None) -> None:
        if self._active:
            with self._lock, contextlib.suppress(Exception):
                self._check_variables()
                view = self._observer.snapshot(deep=False, ended_by=error)
                self.send("ended", exit_code=exit_code, view=view)

    def _serve(self, running: threading.Event) -> None:
        running.set()
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        pending = b""
        while self._active:
            if poller.poll(self._pause_s() * 1000):
                try:
                    received = self._socket.recv(4096)
                except OSError:
                    return
                if not received:
                    return
                *requests, pending = (pending + received).split(b"\n")
            else:
                requests = [b'{"type": "pulse"}']
            for request in requests:
                # What the script does to its objects must never bring a traceback of ours to its screen.
                with self._lock, contextlib.suppress(Exception):
                    if self._active:
                        self._answer(json.loads(request))

    def _pause_s(self) -> float:
        """Each pulse takes the GIL for a moment, so they are quick only at the start and as a wait begins."""
        young = self._pulses < 20 or 0 < self._observer.waited_s < 5
        # Uneven, so that pulses don't fall in step with the training loop and see only one part of it.
        return (_QUICK_PULSE_S if young else _STEADY_PULSE_S) * (0.8 + self._pulses * 0.618 % 1 * 0.4)

    def _answer(self, request: Json) -> None:
        match request["type"]:
            case "pulse":
                self._pulses += 1
                self._check_variables()
                self.send("pulse", view=self._observer.pulse())
            case "snapshot":
                self.send(
                    "snapshot",
                    id=request["id"],
                    view=self._observer.snapshot(deep=request["deep"], ended_by=self.uncaught),
                )
            case "stop":
                activity.state.stop_requested = True
            case "terminal":
                self.has_terminal.set()

    def _check_variables(self) -> None:
        environment = getattr(os.environ, "_data", None)  # comparing this costs a hundredth of the look-ups
        if not self._watched or environment == self._environment:
            return
        self._environment = dict(environment or {})
        for name in [name for name, value in self._watched.items() if os.environ.get(name) != value]:
            del self._watched[name]
            self.send("variable", name=name)

    def _finish(self) -> None:
        """The last exit handler. From here on this thread stays out of torch, which is being torn down."""
        if self._active:
            with self._lock:
                self.send("finalizing", view=self._observer.pulse())
                self._active = False

    def _leave_to_parent(self) -> None:
        """A loader worker is not the rank: its crash or exit must not be taken for the rank's."""
        if self._socket.fileno() < 0:
            return
        self._active = False
        self._lock = threading.RLock()
        faulthandler.unregister(STACK_SIGNAL)
        crashes.stop_dumping()
        self._socket.close()
        self._dumps.close()
