"""A process's place in a job, and the means of reading it from variables."""

import dataclasses
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from instep.errors import UsageError

Env = Mapping[str, str]

DEFAULT_PORT = 29500
_DERIVED_PORTS = range(15000, 29000)  # below torch's default, Kubernetes' node ports and the ephemeral range


class Found(NamedTuple):
    """A value and where it came from."""

    value: Any
    origin: str


@dataclass(frozen=True)
class Topology:
    """What variables and files tell about this process. What they can't tell is None."""

    source: str
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    local_world_size: int | None = None
    node_rank: int | None = None
    num_nodes: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    job_id: str | None = None
    """Equal on all ranks, and different for two steps of one job."""
    hosts: tuple[str, ...] = ()
    """The hosts that the scheduler granted. The job may use only some."""
    port_is_derived: bool = False
    """Nobody chose or reserved ``master_port``, so another program may hold it."""
    origins: Mapping[str, str] = field(default_factory=dict, compare=False)
    warnings: tuple[str, ...] = ()

    @property
    def shares_node(self) -> bool:
        """Whether some host is known to run more than one of the processes."""
        return (self.local_world_size or 1) > 1 or (self.num_nodes or self.world_size) < self.world_size

    def told(self, **found: Found | None) -> "Topology":
        """A copy with each value that was found."""
        known = {name: one for name, one in found.items() if one is not None}
        origins = {**self.origins, **{name: one.origin for name, one in known.items()}}
        return dataclasses.replace(self, origins=origins, **{name: one.value for name, one in known.items()})

    def filled(self, **found: Found | None) -> "Topology":
        """Like `told`, but what is known already stays."""
        return self.told(**{name: one for name, one in found.items() if getattr(self, name) in (None, ())})

    def found(self, name: str) -> Found | None:
        return Found(getattr(self, name), self.origins[name]) if name in self.origins else None

    def quote(self, name: str) -> str:
        return f"{self.origins.get(name, name)} is {getattr(self, name)}"


def text(env: Env, *names: str) -> Found | None:
    """The first of the variables that is set. An empty one counts as unset."""
    for name in names:
        if value := env.get(name, "").strip():
            return Found(value, name)
    return None


def number(env: Env, *names: str, least: int = 0, most: int = 2**63) -> Found | None:
    found = text(env, *names)
    if found is None:
        return None
    value, name = found
    if not (value.isascii() and value.isdigit() and len(value) < 20 and least <= int(value) <= most):
        bounds = f"of at least {least}" if most == 2**63 else f"from {least} to {most}"
        raise UsageError(f"{name} is {value!r}, but must be a whole number {bounds}. Correct it or unset it.")
    return Found(int(value), name)


def port(env: Env, *names: str) -> Found | None:
    return number(env, *names, least=1, most=65535)


def placed(source: str, env: Env, rank: str, size: str, local_rank: str, local_size: str) -> Topology | None:
    """Read a launcher's four variables. The first two must come together."""
    found_rank, found_size = number(env, rank), number(env, size, least=1)
    if found_rank is None or found_size is None:
        if (lone := found_rank or found_size) is None:
            return None
        missing = size if found_rank else rank
        raise UsageError(f"{lone.origin} is {lone.value}, but {missing} is not set. Set both, or neither.")
    return Topology(source).told(
        rank=found_rank,
        world_size=found_size,
        local_rank=number(env, local_rank),
        local_world_size=number(env, local_size, least=1),
    )


def one_a_node(source: str, index: Found, count: Found) -> Topology:
    """The place of a process on a platform that starts one on each node."""
    why = "one process a node"
    topology = Topology(source).told(rank=index, node_rank=index, world_size=count, num_nodes=count)
    return topology.told(local_rank=Found(0, why), local_world_size=Found(1, why))


def listed_hosts(env: Env, name: str) -> Found | None:
    """The hosts in the file that a variable names. Such a file may exist on the first node only."""
    try:
        with open(env.get(name, ""), errors="replace") as file:
            hosts = tuple(line.split()[0] for line in file if line.strip())
    except OSError:
        return None
    return Found(hosts, name) if hosts else None


def with_hosts(topology: Topology, hosts: Found) -> Topology:
    """Add the hosts of a scheduler whose launchers put rank 0 on the first."""
    topology = topology.filled(hosts=hosts)
    if topology.local_world_size == topology.world_size:
        return topology  # the one host in use may be any of them
    return topology.filled(master_addr=Found(hosts.value[0], f"first host of {hosts.origin}"))


def derived_port(key: str, offset: int = 0) -> int:
    """A port that all ranks work out alike. Different offsets under one key give different ports."""
    return _DERIVED_PORTS[(zlib.crc32(key.encode(errors="replace")) + offset) % len(_DERIVED_PORTS)]


def check(topology: Topology) -> None:
    """Refuse values that contradict each other."""
    for small, large, gap in (
        ("rank", "world_size", 1),
        ("local_rank", "local_world_size", 1),
        ("local_rank", "world_size", 1),
        ("local_world_size", "world_size", 0),
    ):
        low, high = getattr(topology, small), getattr(topology, large)
        if low is not None and high is not None and low + gap > high:
            rule = "be below" if gap else "not exceed"
            raise UsageError(
                f"{topology.quote(small)}, but {topology.quote(large)}. "
                f"The first must {rule} the second: correct or unset them."
            )
