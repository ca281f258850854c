"""Gathers a small frame from each of N members in log2(N) rounds, by Bruck's algorithm. Gloo's ring takes N - 1."""

import zlib
from collections.abc import Callable, Iterator

Trade = Callable[[bytes, int, int], bytes]
"""Sends a message to one member, and returns another's: (message, to, source)."""
_PACKET_BYTES = 1200


def partners(index: int, size: int) -> Iterator[tuple[int, int]]:
    """For each round, whom this member sends to, and whom it hears from."""
    for power in range((size - 1).bit_length()):
        yield (index - 2**power) % size, (index + 2**power) % size


def gather(frame: bytes, index: int, size: int, trade: Trade) -> bytes:
    """All members' frames, which have one length, joined in order.

    Frames are mostly the same on all members, so compression keeps a message within one packet.
    """
    known = frame  # from this member's own frame on, around the circle
    for to, source in partners(index, size):
        message = known[: size * len(frame) - len(known)]
        if len(message) <= _PACKET_BYTES:
            known += trade(message, to, source)
        else:
            known += zlib.decompress(trade(zlib.compress(message), to, source))
    first = (size - index) * len(frame)
    return known[first:] + known[:first]
