"""How a node introduces itself to the coordinator, and why it may be turned away."""

import importlib.util
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from instep import __version__


@dataclass(frozen=True)
class Hello:
    job: str
    host: str
    nproc: int
    node_rank: int | None = None
    sizes: tuple[int, ...] = ()
    """The least and the most nodes, where this node was told them."""
    shares_node: bool = False
    has_console: bool = False
    instep: str = __version__
    torch: str = ""
    instance: str = ""


def introduce(job: str, nproc: int, node_rank: int | None = None) -> Hello:
    return Hello(
        job, socket.gethostname(), nproc, node_rank, torch=_torch_version(), instance=os.urandom(8).hex()
    )


def _torch_version() -> str:
    """Read from its file: importing torch takes seconds, and importlib.metadata tens of milliseconds."""
    try:
        spec = importlib.util.find_spec("torch")
        text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    except (OSError, ValueError):
        return ""
    found = re.search(r"""^__version__ = ['"]([^'"]+)""", text, re.MULTILINE)
    return found[1] if found else ""


def disagreement(new: Hello, known: Hello) -> str | None:
    """Why two nodes of one job can't work together."""
    for name, theirs, ours in (("instep", new.instep, known.instep), ("torch", new.torch, known.torch)):
        if theirs != ours:
            return (
                f"{new.host} has {name} {theirs or 'missing'}, but {known.host} has {name} {ours or 'missing'}."
                " Install the same version on all nodes."
            )
    if new.sizes and known.sizes and new.sizes != known.sizes:
        theirs, ours = (":".join(map(str, dict.fromkeys(hello.sizes))) for hello in (new, known))
        return f"{new.host} has --nnodes {theirs}, but {known.host} has --nnodes {ours}. Give all nodes the same."
    return None
