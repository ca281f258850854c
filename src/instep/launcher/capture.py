"""Drains a rank's pipes into its log and into a backlog for the screen, so that the rank never waits."""

import contextlib
import fcntl
import os
import struct
from collections.abc import Callable
from enum import IntEnum

from instep.launcher.backlog import Backlog
from instep.launcher.lines import LineCutter

FRAME = struct.Struct("<iBBI")
"""Rank, stream, piece and length, followed by that many bytes."""
STDOUT, STDERR, LOG_ONLY = 1, 2, 3
_READ_SIZE = 1 << 18
_TAIL_SIZE = 8192


class Piece(IntEnum):
    LINES = 0
    LIVE = 1
    SNAPSHOT = 2


class _File:
    """A log that gives up quietly, after one warning, on whatever the disk refuses."""

    def __init__(self, path: str, warn: Callable[[str], None]) -> None:
        self._path = path
        self._warn: Callable[[str], None] | None = warn
        self._fd = -1
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            self._complain(error)

    def write(self, data: bytes) -> None:
        try:
            while data and self._fd >= 0:
                data = data[os.write(self._fd, data) :]
        except OSError as error:
            self._complain(error)

    def close(self) -> None:
        if self._fd >= 0:
            with contextlib.suppress(OSError):
                os.close(self._fd)
            self._fd = -1

    def _complain(self, error: OSError) -> None:
        if self._warn is not None:
            self._warn(
                f"can't write {self._path} ({error.strerror}). The job goes on, but this log has gaps."
            )
            self._warn = None


class Capture:
    """One rank's standard output, standard error and log-only pipe."""

    def __init__(
        self,
        rank: int,
        paths: dict[str, str | None],
        shown: bool,
        screen: Backlog,
        warn: Callable[[str], None],
    ) -> None:
        self._rank, self._shown, self._screen, self._warn = rank, shown, screen, warn
        self._opened = {path: _File(path, warn) for path in set(paths.values()) if path}
        self._files = {
            stream: [self._opened[path] for path in {paths["log"], paths[name]} if path]
            for stream, name in ((STDOUT, "stdout"), (STDERR, "stderr"), (LOG_ONLY, "stderr"))
        }
        self._cutters = {stream: LineCutter() for stream in self._files}
        self._dropped = False
        self._tail = b""
        self.readers: dict[int, int] = {}
        """The stream that each open descriptor carries."""
        self.writers: dict[int, int] = {}
        """The rank's descriptor for each stream."""
        for stream in self._files:
            reader, self.writers[stream] = os.pipe()
            os.set_blocking(reader, False)
            self.readers[reader] = stream
            if stream != LOG_ONLY:
                with contextlib.suppress(OSError, AttributeError):
                    fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, _READ_SIZE)

    @property
    def idle(self) -> bool:
        return all(cutter.idle for cutter in self._cutters.values())

    def close_writers(self) -> None:
        while self.writers:
            os.close(self.writers.popitem()[1])

    def read(self) -> None:
        """One read of each pipe, which is as much as a pipe holds."""
        for reader, stream in list(self.readers.items()):
            try:
                data = os.read(reader, _READ_SIZE)
            except BlockingIOError:
                continue
            if not data:
                os.close(reader)
                del self.readers[reader]
                self._emit(stream, Piece.LINES, self._cutters[stream].close())
                continue
            if stream == STDERR:
                self._tail = (self._tail + data[-_TAIL_SIZE:])[-_TAIL_SIZE:]
            self._emit(stream, Piece.LINES, self._cutters[stream].feed(data))

    def last_words(self) -> str:
        """The end of all that the rank has written to standard error so far."""
        self.read()
        return self._tail.decode(errors="replace")

    def tick(self, now: float) -> None:
        for stream, cutter in self._cutters.items():
            if not cutter.idle:
                cut = cutter.tick(now)
                self._emit(stream, Piece.LINES, cut.lines)
                self._emit(stream, Piece.SNAPSHOT, cut.snapshot)
                if cut.live is not None:
                    self._show(stream, Piece.LIVE, cut.live)

    def finish(self) -> None:
        self.read()
        for stream, cutter in self._cutters.items():
            self._emit(stream, Piece.LINES, cutter.close())
            self._show(stream, Piece.LIVE, b"")
        self.close()

    def close(self) -> None:
        while self.readers:
            os.close(self.readers.popitem()[0])
        for file in self._opened.values():
            file.close()

    def _emit(self, stream: int, piece: Piece, data: bytes) -> None:
        if data:
            for file in self._files[stream]:
                file.write(data)
            self._show(stream, piece, data)

    def _show(self, stream: int, piece: Piece, data: bytes) -> None:
        if stream == LOG_ONLY or not self._shown:
            return
        if (
            not self._screen.put(FRAME.pack(self._rank, stream, piece, len(data)) + data)
            and not self._dropped
        ):
            self._dropped = True
            self._warn(
                f"some output of rank {self._rank} is not shown: the reader is slow and the disk full."
            )
