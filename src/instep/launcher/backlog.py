"""A queue of bytes for a reader that may stall, which overflows from memory into a nameless file."""

import os
import socket
import tempfile
from typing import IO

_MOST_IN_MEMORY = 4 << 20


class Backlog:
    def __init__(self, reader: socket.socket) -> None:
        reader.setblocking(False)
        self.reader = reader
        self.folder: str | None = None
        """Where the file is made, if it comes to that."""
        self._memory = bytearray()
        self._file: IO[bytes] | None = None
        self._read = self._written = 0
        self._abandoned = False

    @property
    def empty(self) -> bool:
        return not self._memory and self._read == self._written

    def put(self, record: bytes) -> bool:
        """Queue a record whole, or not at all when the disk is full."""
        if self._abandoned:
            return True
        if self._read == self._written and len(self._memory) < _MOST_IN_MEMORY:
            self._memory += record
            return True
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
            if os.pwrite(self._file.fileno(), record, self._written) < len(record):
                return False
        except OSError:
            return False
        self._written += len(record)
        return True

    def send(self) -> None:
        """Pass on as much as the reader takes without waiting."""
        try:
            while not self.empty:
                if not self._memory and self._file is not None:
                    wanted = min(1 << 20, self._written - self._read)
                    self._memory += os.pread(self._file.fileno(), wanted, self._read)
                    self._read += wanted
                    if self._read == self._written:
                        self._read = self._written = 0
                        self._file.truncate(0)
                del self._memory[: self.reader.send(self._memory)]
        except BlockingIOError:
            pass
        except OSError:
            self.abandon()

    def abandon(self) -> None:
        """The reader is gone: forget what is queued, and all that follows."""
        self._abandoned = True
        self._memory.clear()
        self._read = self._written = 0

    def close(self) -> None:
        self.abandon()
        self.reader.close()
        if self._file is not None:
            self._file.close()
