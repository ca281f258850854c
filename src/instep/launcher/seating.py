"""Gives each node of an attempt its ranks, and the address at which it finds rank 0."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from instep.launcher.roster import Member
from instep.launcher.variables import Seat

LOOPBACK = "127.0.0.1"


def seats(members: Sequence[Member], common: Seat) -> list[Seat]:
    """`common` has what is equal for all. Its master address, if it has one, is the user's choice.

    The control links have shown which addresses work, so no name is looked up.
    """
    outward = next((m.link.own_address for m in members if not m.is_here), None) or LOOPBACK

    def address(member: Member, seen_from: Member) -> str:
        if not member.is_here:
            return member.link.peer_address or LOOPBACK
        return outward if seen_from.is_here else seen_from.link.own_address or outward

    shared = any(member.hello.shares_node for member in members)
    nodes = [member.hello.host if shared else index for index, member in enumerate(members)]
    node_ranks = {node: rank for rank, node in enumerate(dict.fromkeys(nodes))}
    sizes: Counter[object] = Counter()
    for node, member in zip(nodes, members, strict=True):
        sizes[node] += member.hello.nproc
    common = replace(common, nodes=len(node_ranks), world_size=sizes.total())
    seated: Counter[object] = Counter()
    result, first_rank = [], 0
    for node, member in zip(nodes, members, strict=True):
        result.append(
            replace(
                common,
                node_rank=node_ranks[node],
                first_rank=first_rank,
                first_local_rank=seated[node],
                local_world_size=sizes[node],
                master_addr=common.master_addr or address(members[0], member),
                own_address=outward if member.is_here else "",
            )
        )
        seated[node] += member.hello.nproc
        first_rank += member.hello.nproc
    return result
