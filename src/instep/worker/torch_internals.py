"""Every private torch call of the launcher. Where one is missing, reports lose detail and nothing else.

Nothing here imports torch: a script that doesn't use it must not pay for it.
"""

import contextlib
import pickle
import socket
import sys
import time
from typing import Any

_SIZED_ALIKE = ("all_reduce", "broadcast", "all_gather", "reduce", "_all_gather_base", "_reduce_scatter_base")


def _dumps(*, entries: bool) -> list[dict[str, Any]]:
    """The flight recorders of Gloo and NCCL."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    # Reading a recorded stack makes torch import its compiler, which takes seconds if no optimizer has done so.
    stacks = entries and "torch._inductor" in sys.modules
    found = []
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        with contextlib.suppress(Exception):
            found.append(pickle.loads(getattr(c10d, name)(entries, stacks, False)))
    return found


class Recorder:
    def __init__(self) -> None:
        self._members: dict[str, list[int]] = {}
        self._read_at: object = None
        self._latest: list[dict[str, Any]] = []

    def counts(self) -> list[tuple[int, int]]:
        """Operations (begun, completed) for each group. Cheap, but Gloo never completes a send here."""
        if not self._note_members():
            return []
        return [
            (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
            for dump in _dumps(entries=False)
            for status in dump.get("pg_status", {}).values()
        ]

    def _note_members(self) -> bool:
        """Remember who is in each group, for after its destruction. False while no group was ever made."""
        # Looked up in the module's dict, since this thread must not wait for an import that is under way.
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        with contextlib.suppress(Exception):
            world = vars(c10d)["_world"]
            for group, name in list(world.pg_names.items()):
                if name not in self._members:
                    self._members[name] = list(world.pg_group_ranks[group])
            return bool(self._members) or vars(c10d)["_default_pg_init_method"] is not None
        return False

    def collectives(self) -> list[dict[str, Any]]:
        """For each group its oldest unfinished collective, or else its last; the most recent comes last."""
        counts = self.counts()
        if not counts or counts != self._read_at:  # reading takes tens of milliseconds, with the GIL held
            self._read_at = counts
            with contextlib.suppress(Exception):
                self._latest = self._read()
        return [dict(collective) for collective in self._latest]

    def _read(self) -> list[dict[str, Any]]:
        chosen: dict[str, dict[str, Any]] = {}
        for dump in _dumps(entries=True):
            for entry in dump.get("entries", ()):
                backend = entry["profiling_name"].partition(":")[0]
                group = f"{backend} {entry['process_group'][0]}" + (" p2p" if entry["is_p2p"] else "")
                if group not in chosen or not _is_unfinished(chosen[group]):
                    chosen[group] = entry
        ordered = sorted(chosen.items(), key=lambda item: item[1]["time_created_ns"])
        return [self._describe(group, entry) for group, entry in ordered]

    def _describe(self, group: str, entry: dict[str, Any]) -> dict[str, Any]:
        op = entry["profiling_name"].partition(":")[2]
        operands = zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
        return {
            "group": group,
            "ranks": self._members.get(entry["process_group"][0], []),
            "number": 0 if entry["is_p2p"] else entry["collective_seq_id"],
            "op": op,
            "operand": ", ".join(f"{kind}{list(size)}" for kind, size in operands)
            if op in _SIZED_ALIKE
            else "",
            "unfinished": _is_unfinished(entry),
            "stack": [(f["filename"], f["line"], f["name"]) for f in entry.get("frames", ())[:40]][::-1],
        }


def _is_unfinished(entry: dict[str, Any]) -> bool:
    return not entry["retired"] and entry["state"] != "completed"


def join_store_promptly(master_port: int) -> None:
    """Keep ranks from sleeping in torch's half-second back-off when they come a moment before rank 0.

    Forked ranks start within milliseconds of each other, so that sleep would be most of a restart.
    """
    module: Any = sys.modules.get("torch.distributed.rendezvous")
    create = getattr(module, "_create_c10d_store", None)
    if create is None:
        return

    def _create_c10d_store(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        deadline = time.monotonic() + 1
        while rank != 0 and port == master_port and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection((hostname, port), timeout=1):
                break
            time.sleep(0.002)
        return create(hostname, port, rank, *args, **kwargs)

    module._create_c10d_store = _create_c10d_store
