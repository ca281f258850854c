"""TCP connections to the log2(N) members that `doubling` sends to, and from those that send to this one.

Gloo announces each message and waits for the receiver's answer, and hands it from thread to thread. Here the caller
writes a frame itself, and one trip takes it there.
"""

import contextlib
import json
import os
import secrets
import socket
import struct
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from instep.discovery import network
from instep.log import ignoring
from instep.runtime.transport import doubling

_CONNECT_S = 10.0
_SPELL_S = 0.2
_LENGTH = struct.Struct("<I")
_TOKEN_BYTES = 16

A = TypeVar("A")
R = TypeVar("R")
Gather = Callable[[bytes], Sequence[bytes]]


class Neighbours:
    def __init__(self, outgoing: dict[int, socket.socket], incoming: dict[int, socket.socket]) -> None:
        self._outgoing, self._incoming = outgoing, incoming
        self._arrived = {member: bytearray() for member in incoming}
        self._all = [*outgoing.values(), *incoming.values()]
        for connection in self._all:
            connection.settimeout(_SPELL_S)
        self.forget = weakref.finalize(self, _close, self._all)
        """Close this process's copies, and tell nobody."""
        self.forget.atexit = False

    def trade(self, message: bytes, to: int, source: int, timeout_s: float) -> bytes:
        """Raises ``OSError`` if either member is gone, or takes too long."""
        unsent, arrived = _LENGTH.pack(len(message)) + message, self._arrived[source]
        spells = 0  # counted, so that time spent suspended is not
        while True:
            # All send at once, so one that only sent could wait for good, once the buffers are full.
            if unsent:
                unsent = unsent[_unless_late(self._outgoing[to].send, unsent) or 0 :]
            while len(arrived) < (end := _end_of_first(arrived)):
                if (more := _unless_late(self._incoming[source].recv, 1 << 16)) is None:
                    break
                if not more:
                    raise ConnectionError("connection closed")
                arrived += more
            if len(arrived) >= end and not unsent:
                answer = bytes(arrived[_LENGTH.size : end])
                del arrived[:end]
                return answer
            spells += 1
            if spells * _SPELL_S >= timeout_s:
                raise TimeoutError("timed out")

    def hang_up(self) -> None:
        """Those who wait for this member get an error, even if a child process has copies of the sockets."""
        for connection in self._all:
            with ignoring(OSError, because="the other end has closed it already"):
                connection.shutdown(socket.SHUT_RDWR)
        self.forget()


def connect(index: int, size: int, gather: Gather) -> Neighbours | None:
    """A collective. None, on every member, if any of them can't reach its neighbours."""
    token = secrets.token_hex(_TOKEN_BYTES // 2)
    rounds = list(doubling.partners(index, size))
    with contextlib.ExitStack() as stack:
        listener = None
        with ignoring(OSError, because="frames then go over Gloo"):
            listener = _listen()
        with listener or contextlib.nullcontext():
            offer = listener and [*listener.getsockname()[:2], token]
            offers = [json.loads(one) for one in gather(json.dumps(offer).encode())]
            if listener is None or not all(offers):
                return None
            outgoing: dict[int, socket.socket] = {}
            incoming: dict[int, socket.socket] = {}
            with ignoring(OSError, because="frames then go over Gloo"):
                outgoing = {to: _call(offers[to], index, stack) for to, _ in rounds}
            # The kernel takes calls before they are accepted, so nobody need wait for one that will never come.
            if not all(gather(b"called" if outgoing else b"")):
                return None
            with ignoring(OSError, because="frames then go over Gloo"):
                incoming = _admit(listener, {_greeting(token, source): source for _, source in rounds}, stack)
        if not all(gather(b"ready" if incoming else b"")):
            return None
        stack.pop_all()
    return Neighbours(outgoing, incoming)


def _listen() -> socket.socket | None:
    """At the address that Gloo takes. None if the user has given Gloo something other than plain TCP, such as TLS."""
    if os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") != "TCP":
        return None
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    found = network.addresses_of(interface) if interface else network.resolve(socket.gethostname())
    if not found:
        return None
    return socket.create_server((found[0], 0), family=socket.AF_INET6 if ":" in found[0] else socket.AF_INET)


def _call(offer: tuple[str, int, str], member: int, stack: contextlib.ExitStack) -> socket.socket:
    host, port, token = offer
    connection = stack.enter_context(socket.create_connection((host, port), _CONNECT_S))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(_greeting(token, member))
    return connection


def _greeting(token: str, member: int) -> bytes:
    return token.encode() + _LENGTH.pack(member)


def _admit(
    listener: socket.socket, expected: dict[bytes, int], stack: contextlib.ExitStack
) -> dict[int, socket.socket]:
    admitted, deadline = {}, time.monotonic() + _CONNECT_S
    while expected:
        listener.settimeout(left_s := max(deadline - time.monotonic(), 1e-3))
        connection = stack.enter_context(listener.accept()[0])
        connection.settimeout(left_s)
        if (member := expected.pop(connection.recv(_TOKEN_BYTES + _LENGTH.size), None)) is None:
            connection.close()
        else:
            admitted[member] = connection
    return admitted


def _unless_late(call: Callable[[A], R], argument: A) -> R | None:
    try:
        return call(argument)
    except TimeoutError as error:
        if error.errno is not None:  # the kernel has given the connection up
            raise
        return None


def _end_of_first(arrived: bytearray) -> int:
    return _LENGTH.size + (_LENGTH.unpack_from(arrived)[0] if len(arrived) >= _LENGTH.size else 0)


def _close(connections: Iterable[socket.socket]) -> None:
    for connection in connections:
        connection.close()
