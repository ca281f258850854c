"""Follows a rank's collectives in torch's flight recorders, and notices when they show nothing."""

import os
import time
from dataclasses import dataclass

from instep import activity
from instep.diagnosis.evidence import Collective
from instep.worker import entries, torch_internals
from instep.worker.entries import Json
from instep.worker.torch_internals import Dump, Group, Source

_SCAN_EVERY_S = 5.0
"""Reading all entries holds the GIL for about 50 ms."""


@dataclass(frozen=True)
class Status:
    """A recorder's counters for one group."""

    source: Source
    enqueued: int
    started: int
    completed: int


@dataclass(frozen=True)
class Counters:
    """Cheap to read. They change whenever a collective is called or finishes."""

    statuses: tuple[Status, ...] = ()
    groups: tuple[Group, ...] = ()

    @property
    def count(self) -> int:
        return sum(status.enqueued for status in self.statuses) or sum(g.issued or 0 for g in self.groups)

    @property
    def is_hooked(self) -> bool:
        return any(status.source.kind == "hook" for status in self.statuses)

    @property
    def has_unrecorded(self) -> bool:
        """Whether a group's last operation has no entry, as with ``isend`` under Gloo's built-in recorder."""
        recorded = {status.enqueued for status in self.statuses}
        gloo = (group for group in self.groups if group.backend == "gloo")
        return not self.is_hooked and any(group.issued and group.issued not in recorded for group in gloo)


class FlightRecorder:
    def __init__(self) -> None:
        self.members: dict[str, tuple[int, ...]] = {}
        """Kept after a group's destruction."""
        self.blind = ""
        """Why collectives can't be seen."""
        self._sources: list[Source] | None = None
        self._backends_seen: set[str] = set()
        self._knows_groups = self._was_in_collective = False
        self._scan: tuple[Counters, float, bool] | None = None
        self._latest: tuple[Counters, float, list[Collective]] | None = None

    def counters(self) -> Counters:
        groups = torch_internals.groups()
        if groups is None:
            return Counters()
        self.members.update((group.name, group.ranks) for group in groups)
        if self._sources is None:
            self._sources = torch_internals.sources()
        try:
            dumps = [(source, source.read(entries=False)) for source in self._sources]
            statuses = tuple(
                _status(source, one) for source, dump in dumps for one in dump["pg_status"].values()
            )
            self._knows_groups = any(dump.get("pg_config") for _, dump in dumps)
        except Exception as error:
            statuses = ()
            self._give_up(error)
        return Counters(statuses, tuple(groups))

    def check(self, counters: Counters, *, in_collective: bool) -> None:
        """Set `blind` if collectives have run and no recorder has an entry. `in_collective` is by the stack."""
        if self.blind or self._sources is None or os.environ.get("WORLD_SIZE") == "1":
            return
        if os.environ.get("TORCH_FR_BUFFER_SIZE") == "0":
            self.blind = "TORCH_FR_BUFFER_SIZE is 0, which turns torch's flight recorder off"
            return
        if not self._sources:
            self.blind = "this torch has no flight recorder that instep can read"
            return
        for group in counters.groups:
            if not self._has_seen(group) and self._should_have_seen(group, in_collective):
                for _, entry in self._current(self._sources):
                    self._backends_seen |= {entries.backend_of(entry), f"group {entry['process_group'][0]}"}
                if not self._has_seen(group):
                    self.blind = self.blind or f"torch's flight recorder has no entry for {group.backend}"
        self._was_in_collective = in_collective

    def _has_seen(self, group: Group) -> bool:
        seen = self._backends_seen
        return f"group {group.name}" in seen or any(name.startswith(group.backend) for name in seen)

    def _should_have_seen(self, group: Group, in_collective: bool) -> bool:
        if len(group.ranks) < 2:
            return False
        waits = in_collective and self._was_in_collective
        if group.issued is None:
            return waits and not self._backends_seen
        if group.backend == "gloo":  # it also counts what it never records, such as monitored_barrier
            return group.issued > 0 and (waits or not self._knows_groups)
        return group.issued > 1  # the first may still be setting up its communicator, with no entry yet

    def is_waiting(self, counters: Counters, still_s: float) -> bool:
        """Whether the rank is held up in a collective, given how long its counters have stood still.

        The CPU runs ahead of a device, so a collective that is merely queued there is no wait. It is one once
        the device has begun it, or when nothing has moved since the last look.
        """
        statuses = counters.statuses
        behind = {
            s.source for s in statuses if s.enqueued > s.completed and (still_s or not s.source.on_device)
        }
        if any(s.started > s.completed for s in statuses):
            return True
        if still_s < _SCAN_EVERY_S:
            # Hooks count the operation that finished last, which need not be the last one called.
            return any(source.kind != "hook" or self._has_unfinished([source], True) for source in behind)
        # Only entries are sure. NCCL's counters mix the numbers of sends and of collectives, and Gloo's stay
        # behind for good if its threads note the ends of two collectives in the wrong order.
        now = time.monotonic()
        if not self._scan or self._scan[0] != counters or (self._scan[2] and now > self._scan[1]):
            inexact = [source for source in self._sources or () if source.kind != "gloo" or source in behind]
            self._scan = counters, now + _SCAN_EVERY_S, self._has_unfinished(inexact, False)
        return self._scan[2]

    def _has_unfinished(self, sources: list[Source], briefly: bool) -> bool:
        return any(entries.is_unfinished(entry) for _, entry in self._current(sources, only_active=briefly))

    def collectives(self) -> list[Collective]:
        """For each group its oldest unfinished collective, or else its last; the most recent comes last."""
        counters, now = self.counters(), time.monotonic()
        if not self._latest or self._latest[0] != counters or now > self._latest[1]:
            found = self._current(self._sources or [], stacks=True)
            members = self.members | activity.groups
            try:
                found.sort(key=lambda pair: pair[1]["time_created_ns"])
                described = [entries.describe(e, members, on_device=s.on_device) for s, e in found]
            except (LookupError, TypeError) as error:
                described = []
                self._give_up(error)
            self._latest = counters, now + _SCAN_EVERY_S, described
        return list(self._latest[2])

    def _current(
        self, sources: list[Source], *, only_active: bool = False, stacks: bool = False
    ) -> list[tuple[Source, Json]]:
        found = []
        try:
            for source in sources:
                # NCCL's built-in recorder needs the finished entries too, to tell the parts of a coalesced one.
                brief = only_active and source.kind == "hook"
                dump = source.read(entries=True, only_active=brief, stacks=stacks)
                found += [(source, entry) for entry in entries.current(dump["entries"])]
        except Exception as error:
            self._give_up(error)
        return found

    def _give_up(self, error: Exception) -> None:
        self._sources = []
        self.blind = f"torch's flight recorder can't be read ({type(error).__name__}: {error})"[:200]


def _status(source: Source, status: Dump) -> Status:
    """Hooks number operations from 0 and the others from 1. All write -1 for none."""
    first = 0 if source.kind == "hook" else 1
    stages = ("enqueued", "started", "completed")
    return Status(source, *(max(int(status[f"last_{stage}_collective"]) + 1 - first, 0) for stage in stages))
