"""Tells an error that a rank caused from one that it suffered, by the words that torch and instep use."""

import re
from typing import Literal

Cause = Literal["own", "peer", "timeout", "mismatch", "interrupt"]
SUFFERED = ("peer", "timeout", "mismatch")

# A lost connection to the user's own server is the rank's own error, so the transport has to be named too.
_TRANSPORT = re.compile(
    r"gloo[/:\]]|Gloo |NCCL|nccl|torch\.distributed\.Dist\w*Error|TCPStore|monitoredBarrier"
)
_MISMATCH = re.compile(r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives")
_TIMEOUT = re.compile(r"[Tt]imed out|wait timeout|operation timeout|Socket Timeout|failed to pass monitored")
_PEER = re.compile(
    r"Connection (closed|reset|refused|was likely closed)|Broken pipe|Socket (unexpectedly )?closed"
    r"|Failed to recv|failed to recv|remote process exit|ncclRemoteError|communicator was aborted"
    r"|connectFullMesh failed|closure caused by|Application timeout caused pair closure"
)
_OURS: dict[str, Cause] = {
    "instep.errors.Mismatch": "mismatch",
    "instep.errors.CollectiveTimeout": "timeout",
    "instep.errors.PeerLost": "peer",
    "KeyboardInterrupt": "interrupt",
}


def cause_of(text: str) -> Cause:
    """Classify an exception's "Type: message", or what a rank printed about one."""
    if ours := _OURS.get(text.partition(":")[0]):
        return ours
    if _TRANSPORT.search(text):
        if _MISMATCH.search(text):
            return "mismatch"
        if _TIMEOUT.search(text):
            return "timeout"
        if _PEER.search(text):
            return "peer"
    return "own"


def cause_of_abort(stderr_tail: str) -> Cause:
    """Gloo and NCCL abort the process on errors in their own threads, and say why on standard error."""
    _, found, reason = stderr_tail.rpartition("terminate called")
    return cause_of(reason) if found else "own"
