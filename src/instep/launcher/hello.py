"""How a node introduces itself to the coordinator, and why it may be turned away."""

import importlib.util
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from instep import __version__
from instep.launcher.plan import Settings

_RULES = {
    "--save-grace": "save_grace_s",
    "--hang-warn": "hang_warn_s",
    "--hang-timeout": "hang_timeout_s",
    "--max-restarts": "max_restarts",
    "--same-failure-limit": "same_failure_limit",
    "--time-limit": "time_limit_s",
    "--requeue": "requeue",
}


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
    rules: tuple[str, ...] = ()
    """Its options among those that only the coordinator's launcher acts on, where they aren't the default."""


def introduce(job: str, nproc: int, node_rank: int | None = None) -> Hello:
    return Hello(
        job, socket.gethostname(), nproc, node_rank, torch=_torch_version(), instance=os.urandom(8).hex()
    )


def rules_of(settings: Settings) -> tuple[str, ...]:
    values = {option: getattr(settings, name) for option, name in _RULES.items()}
    return tuple(
        option if value is True else f"{option} {value or 0:g}"
        for option, value in values.items()
        if value != getattr(Settings, _RULES[option])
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
