"""This host's addresses and interfaces. Nothing here sends a packet, apart from name lookups."""

import ipaddress
import os
import socket
from collections.abc import Iterator

from instep.log import ignoring

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_VIRTUAL = ("docker", "br-", "virbr", "veth", "cni", "flannel", "lxc", "podman")


def own_addresses() -> list[str]:
    """The addresses at which other hosts may reach this one, best first."""
    import psutil

    down = {name for name, stats in psutil.net_if_stats().items() if not stats.isup}
    routed = _default_interfaces()
    usable = [
        (name.startswith(_VIRTUAL), name not in routed, address.is_link_local, address.version, str(address))
        for name, address in _interfaces()
        if name not in down and not address.is_loopback and not _needs_scope(address)
    ]
    return list(dict.fromkeys(entry[-1] for entry in sorted(usable, key=lambda entry: entry[:-1])))


def interface_of(address: str) -> str | None:
    """The interface of this host that has the address."""
    wanted = _parsed(address)
    if wanted and wanted.is_loopback:
        return socket.if_indextoname(1)  # spares a one-host job the import of psutil
    return next((name for name, own in _interfaces() if own == wanted), None) if wanted else None


def addresses_of(interface: str) -> list[str]:
    """Those of an interface of this host, IPv4 first, less those that need a scope."""
    found = [own for name, own in _interfaces() if name == interface and not _needs_scope(own)]
    return [str(own) for own in sorted(found, key=lambda own: own.version)]


def is_loopback(name: str) -> bool:
    """Whether the text itself says so. A host name that merely resolves to loopback doesn't count."""
    address = _parsed(name)
    return address.is_loopback if address else name == "localhost"


def is_own_name(name: str) -> bool:
    own, name = socket.gethostname().lower(), name.lower()
    return name in (own, own.partition(".")[0]) or (name.partition(".")[0] == own and not _parsed(name))


def is_this_host(name: str) -> bool:
    """Whether a name or address means this host, even if the host's own name doesn't resolve."""
    if (address := _parsed(name)) and address.is_unspecified:
        return True
    return is_loopback(name) or is_own_name(name) or any(map(interface_of, resolve(name)))


def resolve(name: str) -> list[str]:
    """A name's addresses; none if it has none yet."""
    if address := _parsed(name):
        return [name.strip("[]") if "%" in name else str(address)]
    try:
        answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(str(answer[4][0]) for answer in answers))


def listen(port: int = 0, loopback: bool = False) -> socket.socket:
    """Listen on 127.0.0.1, or on every address of both families."""
    if loopback:
        return socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)


def reserve_port() -> socket.socket:
    """Bound but not listening: the kernel gives its port to no other job, and rank 0 can still listen there."""
    both = socket.has_dualstack_ipv6()
    reservation = socket.socket(socket.AF_INET6 if both else socket.AF_INET)
    if both:
        reservation.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    reservation.bind(("", 0))  # without SO_REUSEADDR, so that the kernel picks a port that nobody shares
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return reservation


def host_id() -> str:
    """Equal for the processes of one node. Machines with the same name differ in their boot id."""
    boot = ""
    with (
        ignoring(OSError, because="only Linux has a boot id"),
        open("/proc/sys/kernel/random/boot_id") as file,
    ):
        boot = file.read().strip()
    return f"{socket.gethostname()}/{boot}"


def loopback_id() -> str:
    """Equal for processes that reach each other at 127.0.0.1."""
    try:
        return f"{host_id()}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return host_id()


def _needs_scope(address: _Address) -> bool:
    """A link-local IPv6 address is useless without a scope, which differs from host to host."""
    return address.is_link_local and address.version == 6


def _parsed(text: str) -> _Address | None:
    try:
        address = ipaddress.ip_address(text.strip("[]").partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _interfaces() -> Iterator[tuple[str, _Address]]:
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6) and (address := _parsed(entry.address)):
                yield name, address


def _default_interfaces() -> set[str]:
    """The interfaces that have a default route, where /proc tells."""
    names = set()
    with ignoring(OSError, because="only Linux lists routes there"), open("/proc/net/route") as file:
        names |= {row[0] for row in map(str.split, file) if row[1] == row[7] == "00000000"}
    with ignoring(OSError, because="IPv6 may be off"), open("/proc/net/ipv6_route") as file:
        names |= {row[-1] for row in map(str.split, file) if row[1] == "00"}
    return names
