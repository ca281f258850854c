"""Opens CPU channels between the members of a group."""

import collections
import dataclasses
import os
import sys
import weakref

import torch.distributed as dist

from instep import activity
from instep.runtime import context
from instep.runtime.members import Group, Members, members_of
from instep.runtime.transport.base import Alone, Transport
from instep.runtime.transport.gloo import GlooTransport

if sys.platform == "linux":
    from instep.runtime.transport.shm import connect

__all__ = ["Transport", "background_transport", "open_transport", "shared_transport"]

_open: weakref.WeakValueDictionary[str, Transport] = weakref.WeakValueDictionary()
_shared: dict[tuple[str, int], Transport] = {}
# A group that the script made outlives a shutdown, and its store still has the keys of earlier channels.
_openings: weakref.WeakKeyDictionary[dist.ProcessGroup, collections.Counter[str]] = (
    weakref.WeakKeyDictionary()
)


def open_transport(name: str, group: Group = None) -> Transport:
    """A new channel whose collectives never interleave with any other's. It is closed at shutdown.

    Opening it is a collective on ``group``, so do that from the thread that runs the group's collectives.
    """
    members = members_of(group, name)
    return _connect(name, members, name)


def shared_transport(what: str, group: Group = None, name: str = "collectives") -> Transport:
    """The group's one channel of this name, opened on first use. ``what`` names the caller in errors."""
    transport = _shared.get((name, id(dist.group.WORLD if group is None else group)))
    if transport is None:
        members = members_of(group, what)
        transport = _connect(name, members, what.removeprefix("instep."))
        if members.group is not None:
            _shared[name, id(members.group)] = transport
    return transport


def background_transport(name: str, what: str) -> GlooTransport:
    """A new channel of all ranks, for a thread that runs beside training and may outlast a shutdown.

    It waits without spinning. Opening it is a collective, and it closes when the last reference goes.
    """
    members = members_of(None, what)
    transport = GlooTransport(unique_name(name, members), members, None, what)
    transport.connect_neighbours(what)
    transport.members = dataclasses.replace(members, group=None)
    activity.channels.remove(transport.channel)  # the script isn't waiting when that thread is
    return transport


def unique_name(name: str, members: Members) -> str:
    """A name that is the same on all members, and that no other channel of the job has."""
    assert members.group is not None
    counts = _openings.setdefault(members.group, collections.Counter())
    count = counts[name] = counts[name] + 1
    if members.group is not dist.group.WORLD:
        name = f"{name} of group {members.group.group_name} (rank {members.ranks[0]})"
    return name if count == 1 else f"{name} {count}"


def _connect(name: str, members: Members, what: str) -> Transport:
    if len(members.ranks) == 1:
        return Alone(name, members)
    name = unique_name(name, members)
    has_gloo = members.backends.get("cpu") == "gloo"
    # Ranks agree on shared memory over Gloo, which notices a dead one, as the store would not.
    gloo = GlooTransport(name, members, members.group if has_gloo else None, what)
    transport: Transport | None = connect(name, gloo, what) if sys.platform == "linux" else None
    if transport is None and not has_gloo:
        transport = gloo
    else:
        gloo.close()
        transport = transport or GlooTransport(name, members, None, what)
    if isinstance(transport, GlooTransport):
        transport.connect_neighbours(what)
    if not _open:
        context.on_shutdown(_close_all)
    _open[name] = transport
    return transport


def _close_all() -> None:
    for _, transport in sorted(_open.items()):  # in one order on every rank
        transport.close()
    _open.clear()
    _shared.clear()


def _disown_all() -> None:
    for transport in _open.values():
        transport.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
