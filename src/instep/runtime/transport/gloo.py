"""The transport between hosts: torch's Gloo, with a check that ranks are in the same collective."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from instep.runtime import backends, reductions
from instep.runtime.members import Members
from instep.runtime.transport import doubling, layout, neighbours
from instep.runtime.transport.base import SIGNATURE_BYTES, Pending, Transport, signature

_NATIVE = {torch.float32, torch.float64, torch.int8, torch.uint8, torch.int32, torch.int64}
_FRAME_BYTES = 384
_YEAR_S = 365 * 86400


class GlooTransport(Transport):
    """Gloo aborts the process, or mixes up data, when sizes differ. So each collective starts by gathering
    one frame of fixed size, which names it, and which carries the whole of a small one."""

    inline_bytes = _FRAME_BYTES - SIGNATURE_BYTES - 1

    def __init__(self, name: str, members: Members, group: dist.ProcessGroup | None, what: str) -> None:
        """Run over ``group``, or over a new group of its own."""
        super().__init__(name, members)
        self._neighbours: neighbours.Neighbours | None = None
        if group is None:
            self._begin(what, f"opening {name}")
            try:
                group = backends.private_group(name, members)
            except RuntimeError as error:
                self._fail(error)
            self._end()
        self._group: Any = group

    def connect_neighbours(self, what: str) -> None:
        """A collective that makes later frames cheaper, for a channel that is used often."""

        def gather(payload: bytes) -> list[bytes]:
            return [frame.rstrip() for frame in _frames(self._gather(payload.ljust(_FRAME_BYTES)))]

        self._begin(what, f"opening {self.channel.name}")
        try:
            self._neighbours = neighbours.connect(self.index, self.size, gather)
        except RuntimeError as error:
            self._fail(error)
        self.channel.entered -= 1  # it is part of the opening
        self._end()

    def barrier(self, what: str = "barrier") -> None:
        self._exchange(what, "", b"")

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> Tensor:
        flat = layout.packed(tensor)
        small = flat.nbytes <= self.inline_bytes
        operand = f"{layout.describe(tensor)}, {op}"
        blobs = self._exchange("all_reduce", operand, layout.to_blob(flat) if small else b"")
        if small:
            reductions.fold([layout.from_blob(blob, flat.dtype) for blob in blobs], op, flat)
        else:
            self._reduce(flat, op)
        layout.unpack_into(tensor, flat)
        return tensor

    def start_all_reduce(self, tensor: Tensor, op: str = "sum") -> Pending:
        """Unchecked, so for the runtime's own fixed-size, contiguous tensors of a dtype that Gloo knows."""
        self._begin("all_reduce", f"{layout.describe(tensor)}, {op}")
        work = self._group.allreduce([tensor], reductions.TORCH_OPS[op])
        # It counts as finished, or slow work between the start and the wait would look like a hang.
        self._end()
        return _Started(self, work)

    def broadcast(self, tensor: Tensor, src: int) -> Tensor:
        source = self.members.index_of(src)
        flat = layout.packed(tensor)
        small = flat.nbytes <= self.inline_bytes
        payload = layout.to_blob(flat) if small and source == self.index else b""
        blobs = self._exchange("broadcast", f"{layout.describe(tensor)}, src={src}", payload)
        if small:
            flat.copy_(layout.from_blob(blobs[source], flat.dtype))
        else:
            self._begin("broadcast", layout.describe(tensor))
            self._wait(self._send(layout.as_bytes(flat), source))
        if source != self.index:
            layout.unpack_into(tensor, flat)
        return tensor

    def fill(self, op: str, runs: Sequence[Sequence[Tensor]]) -> None:
        self._begin(op, "")
        if all(len(theirs) == 1 and len(theirs[0]) == len(runs[0][0]) for theirs in runs):
            self._wait(self._group.allgather([[theirs[0] for theirs in runs]], list(runs[self.index])))
        else:
            self._wait(*(self._send(run, at) for at, theirs in enumerate(runs) for run in theirs if len(run)))

    def swap(self, outgoing: tuple[int, Tensor] | None, incoming: tuple[int, Tensor] | None) -> None:
        """Send bytes to one member while receiving from one. Unchecked, so both have to expect it, at this size."""
        self._begin("swap", "")
        try:
            works = [self._group.recv([incoming[1]], incoming[0], 0)] if incoming else []
            works += [self._group.send([outgoing[1]], outgoing[0], 0)] if outgoing else []
            for work in works:
                work.wait()  # not in spells: the end of one would close the connection
        except RuntimeError as error:
            self._fail(error)
        self._end()

    def start_send(self, run: Tensor, member: int) -> Any:
        """Returns the work for ``finish``. The bytes have to stay as they are until then."""
        try:
            return self._group.send([run], member, 0)
        except RuntimeError as error:
            self._fail(error)

    def start_receive(self, room: Tensor, member: int) -> Any:
        """The message may be shorter than ``room``. Gloo's thread fills it in, whatever this one does."""
        try:
            return self._group.recv([room], member, 0)
        except RuntimeError as error:
            self._fail(error)

    def finish(self, op: str, works: Sequence[Any]) -> None:
        self._begin(op, "")
        try:
            for work in works:
                work.wait()  # not in spells: the end of one would close the connection
        except RuntimeError as error:
            self._fail(error)
        self._end()

    def disown(self) -> None:
        super().disown()
        if self._neighbours is not None:
            self._neighbours.forget()

    def close(self) -> None:
        if self._neighbours is not None:
            self._neighbours.hang_up()
        super().close()
        self._group = None

    def _reduce(self, flat: Tensor, op: str) -> None:
        wide = flat.to(reductions.working_dtype(flat.dtype))
        wire = torch.view_as_real(wide) if wide.is_complex() and op != "product" else wide
        # Gloo's minimum and maximum lose a NaN or keep it, depending on the rank that it came from.
        if wire.dtype not in _NATIVE or (wire.is_floating_point() and op in ("min", "max")):
            parts = [flat if index == self.index else torch.empty_like(flat) for index in range(self.size)]
            self.fill("all_reduce", [[layout.as_bytes(part)] for part in parts])
            total = torch.empty_like(flat)
            reductions.fold(parts, op, total)
            flat.copy_(total)
            return
        self._begin("all_reduce", f"{layout.describe(flat)}, {op}")
        self._wait(self._group.allreduce([wire], reductions.TORCH_OPS["sum" if op == "avg" else op]))
        if op == "avg":
            wide.div_(self.size)
        if wide is not flat:
            flat.copy_(wide)

    def _exchange(self, op: str, operand: str, payload: bytes) -> list[bytes]:
        self._begin(op, operand)
        mine = signature(op, operand)
        frame = (mine + bytes([len(payload)]) + payload).ljust(_FRAME_BYTES)
        try:
            blob = self._gather(frame)
        except RuntimeError as error:
            self._fail(error)
        frames = _frames(blob)
        if not all(seen.startswith(mine) for seen in frames):
            raise self._mismatch([seen[:SIGNATURE_BYTES] for seen in frames])
        self._end()
        return [seen[SIGNATURE_BYTES + 1 :][: seen[SIGNATURE_BYTES]] for seen in frames]

    def _gather(self, frame: bytes) -> bytes:
        if self._neighbours is not None:
            return doubling.gather(frame, self.index, self.size, self._trade)
        options = backends.AllgatherOptions()
        options.timeout = timedelta(seconds=min(self.timeout_s, _YEAR_S))
        own = layout.from_blob(frame)
        table = own.new_empty(self.size, _FRAME_BYTES)
        backends.wait_for_gloo(self._group.allgather([list(table)], [own], options))
        return layout.to_blob(table)

    def _trade(self, message: bytes, to: int, source: int) -> bytes:
        assert self._neighbours is not None
        try:
            return self._neighbours.trade(message, to, source, self.timeout_s)
        except TimeoutError as error:
            raise RuntimeError("timed out") from error
        except OSError as error:
            self._neighbours.hang_up()  # or members further off would go on waiting
            raise RuntimeError("connection closed") from error

    def _send(self, run: Tensor, source: int) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._group.broadcast([run], options)

    def _wait(self, *works: Any) -> None:
        try:
            for work in works:
                backends.wait_for_gloo(work)
        except RuntimeError as error:
            self._fail(error)
        self._end()

    def _fail(self, error: RuntimeError) -> NoReturn:
        explained = backends.explain(error, self.place(), self.timeout_s)
        raise explained from (None if explained is error else error)


def _frames(blob: bytes) -> list[bytes]:
    return [blob[start : start + _FRAME_BYTES] for start in range(0, len(blob), _FRAME_BYTES)]


@dataclass(frozen=True, slots=True)
class _Started:
    transport: GlooTransport
    work: Any

    def wait(self) -> None:
        try:
            backends.wait_for_gloo(self.work)
        except RuntimeError as error:
            self.transport._fail(error)
