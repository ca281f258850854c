"""Works out who waits for whom."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from instep.diagnosis.evidence import Collective, RankState

Sides = tuple[tuple[RankState, Collective], ...]


@dataclass(frozen=True)
class Standstill:
    waiting: Sides
    absent: tuple[RankState, ...]
    """Ranks that are waited for and wait for nobody. With none, the waiting ranks block each other."""
    conflict: Sides
    """Ranks that met in different collectives or sizes, the odd one out first."""


def awaited(state: RankState) -> Collective | None:
    """The collective that this rank is held up in, or failed in."""
    if state.condition == "stopped" or state.ended_well:
        return None
    return next((collective for collective in state.collectives if collective.unfinished), None)


def find_standstill(states: Sequence[RankState]) -> Standstill | None:
    waiting = tuple((state, found) for state in states if (found := awaited(state)))
    if not waiting:
        return None
    held = {state.rank for state, _ in waiting}
    free = [state for state in states if state.rank not in held]
    wanted = {(found.group, found.number, found.ranks) for _, found in waiting}
    absent = [state for state in free if any(_owes(state, *collective) for collective in wanted)]
    # A rank in main_first stands for the rank that it waits for.
    absent = [state for state in absent if not state.patient] or absent
    conflict = _disagreement(states, waiting)
    if not conflict and not absent and len({(found.group, found.op) for _, found in waiting}) > 1:
        conflict = _odd_first(waiting)
    return Standstill(waiting, tuple(absent), conflict)


def _owes(state: RankState, group: str, number: int, members: tuple[int, ...]) -> bool:
    if members and state.rank not in members:
        return False
    return not any(
        own.group == group and own.number >= number > 0 and not own.unfinished for own in state.collectives
    )


def _disagreement(states: Sequence[RankState], waiting: Sides) -> Sides:
    meetings: dict[tuple[str, int], list[tuple[RankState, Collective]]] = defaultdict(list)
    for state in states:
        for collective in state.collectives:
            meetings[collective.group, collective.number].append((state, collective))
    for key in dict.fromkeys((found.group, found.number) for _, found in waiting if found.number):
        if len({(found.op, found.operand) for _, found in meetings[key]}) > 1:
            return _odd_first(tuple(meetings[key]))
    return ()


def _odd_first(sides: Sides) -> Sides:
    """The smallest party first. In a tie rank 0 is taken to be right."""
    votes = Counter((found.group, found.op, found.operand) for _, found in sides)
    return tuple(sorted(sides, key=lambda s: (votes[s[1].group, s[1].op, s[1].operand], -s[0].rank)))


def find_straggler(states: Sequence[RankState]) -> int | None:
    """The rank that hardly waits while the others spend much of their time waiting."""
    shares = sorted(
        (0.0 if state.condition in ("stopped", "silent") else state.waiting_share, state.rank)
        for state in states
        if state.waiting_share is not None and state.exit_code is None
    )
    if len(shares) < 2:
        return None
    least, rank = shares[0]
    typical = shares[(len(shares) + 1) // 2][0]
    return rank if typical - least >= 0.3 else None
