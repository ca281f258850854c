"""Waits until enough nodes are ready for an attempt, and says meanwhile which are missing."""

import time
from collections.abc import Callable

from instep.diagnosis import wording
from instep.launcher.plan import Settings
from instep.launcher.roster import Roster

_FIRST_REMINDER_S, _REMIND_EVERY_S = 3.0, 30.0
_WARM_WITHIN_S = 60.0


async def gather(
    roster: Roster, settings: Settings, stopped: Callable[[], object], *, first: bool
) -> tuple[str, str] | None:
    """None when the nodes are there or the job is `stopped`. Else the host that it fails for, and why."""
    quorum, changes = roster.quorum, roster.changes
    since = time.monotonic()
    remind_at = since + _FIRST_REMINDER_S

    def fatal_misfit() -> tuple[str, str] | None:
        # Others may yet join an elastic job in a misfit's place, unless its hosts are a fixed list.
        at_once = first and (not quorum.elastic or bool(quorum.host_names))
        return roster.misfit if roster.hopeless or at_once else None

    def settled() -> object:
        # Counting the members first spares a large job from listing the ready ones at every arrival.
        return stopped() or fatal_misfit() or len(roster.members) >= quorum.least <= len(roster.ready())

    while not await changes.until(settled, min(1.0, settings.join_timeout_s)):
        now, short = time.monotonic(), len(roster.members) < quorum.least
        if short and now - since > settings.join_timeout_s:
            host, missing = roster.missing()
            waited = wording.duration(settings.join_timeout_s)
            return host, f"gave up waiting for nodes after {waited} (--join-timeout): {missing}"
        if short and now > remind_at:
            remind_at = now + _REMIND_EVERY_S
            roster.note(f"waiting for nodes: {roster.missing()[1]}")
    if first and quorum.elastic:
        await changes.until(lambda: stopped() or len(roster.members) >= quorum.most, settings.last_call_s)
        await changes.until(
            lambda: stopped() or all(member.warm for member in roster.members), _WARM_WITHIN_S
        )
    return None if stopped() else fatal_misfit()
