"""The control channel: JSON objects of bounded size, each signed with the job's secret.

Both ends open with a random challenge. A signature covers both challenges, the direction and the message's
number, so nothing can be replayed, reordered or sent back. Nothing is encrypted.
"""

import asyncio
import contextlib
import hmac
import json
import os
import socket
import struct
import time

from instep.codec import Json
from instep.errors import InstepError

LARGEST_MESSAGE = 16 << 20
LARGEST_GREETING = 8192
_MAGIC = b"instep/1"
_CHALLENGE_SIZE = 16
_HEADER = struct.Struct(">I32s")


class Stranger(InstepError):
    """The other end does not speak this protocol."""


class WrongSecret(Stranger):
    """It does, but has another secret."""


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._keys = b"", b""
        self._sent = self._received = 0
        self.heard_at = time.monotonic()
        self.own_address = _address(writer.get_extra_info("sockname"))
        self.peer_address = _address(writer.get_extra_info("peername"))

    @staticmethod
    async def pair() -> tuple["Link", "Link"]:
        """For a coordinator and the agent in the same process."""
        first, second = [Link(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]
        return first, second

    async def authenticate(self, secret: str, *, calling: bool) -> None:
        ours = os.urandom(_CHALLENGE_SIZE)
        self._writer.write(_MAGIC + ours)
        try:
            opening = await self._reader.readexactly(len(_MAGIC) + _CHALLENGE_SIZE)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("the connection closed") from None
        if not opening.startswith(_MAGIC):
            raise Stranger("another program answers there")
        theirs = opening[len(_MAGIC) :]
        both = ours + theirs if calling else theirs + ours
        up, down = (hmac.digest(os.fsencode(secret), way + both, "sha256") for way in (b"up", b"down"))
        self._keys = (up, down) if calling else (down, up)
        self.send("proof")
        if await self._read(LARGEST_GREETING) is None:
            raise ConnectionResetError("the connection closed")

    def send(self, kind: str, **fields: object) -> None:
        """Never waits. Bulk data has to be paced by its sender."""
        if self._writer.is_closing():
            return
        body = json.dumps({"type": kind, **fields}, separators=(",", ":")).encode()
        self._sent += 1
        self._writer.write(_HEADER.pack(len(body), _sign(self._keys[0], self._sent, body)) + body)

    async def receive(self, largest: int = LARGEST_MESSAGE) -> Json | None:
        """None once the link is closed, broken or tampered with."""
        try:
            return await self._read(largest)
        except Stranger:
            return None

    async def _read(self, largest: int) -> Json | None:
        try:
            length, signature = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
            if length > largest:
                raise Stranger("it sent an oversized message")
            body = await self._reader.readexactly(length)
        except (asyncio.IncompleteReadError, OSError):
            return None
        self._received += 1
        if not hmac.compare_digest(signature, _sign(self._keys[1], self._received, body)):
            raise WrongSecret("it has another INSTEP_TOKEN")
        try:
            message = json.loads(body)
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict) or not isinstance(message.get("type"), str):
            raise Stranger("it sent something other than a message")
        self.heard_at = time.monotonic()
        return message

    async def flush(self, within_s: float = 2.0) -> None:
        """Close, after giving what is queued a moment to leave."""
        self._writer.close()
        with contextlib.suppress(OSError):
            await asyncio.wait_for(self._writer.wait_closed(), within_s)

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        self._writer.transport.abort()


def _sign(key: bytes, number: int, body: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8) + body, "sha256")


def _address(name: object) -> str | None:
    """None for a socket that is not on a network."""
    return str(name[0]).removeprefix("::ffff:") if isinstance(name, tuple) else None
