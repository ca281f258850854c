"""Gradients that live in shared memory, where each rank sums a slice and writes it to all."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from instep.ddp.buckets import Buckets, Mixture, Reaction
from instep.ddp.layout import BucketPlan, plan_buckets
from instep.ddp.roster import Roster
from instep.dist.layout import publish
from instep.dist.reductions import working_dtype
from instep.dist.shm.segment import Segment, share
from instep.dist.transport import Transport

_CHUNK_BYTES = 256 << 10
"""Small enough to stay in a core's cache between the sum and the copies."""
_MOVE_EARLY_BYTES = 64 << 10


def shared_buckets(transport: Transport, roster: Roster, members: Sequence[int]) -> "SharedBuckets | None":
    """None, on every rank, if the memory can't be had."""
    plans = plan_buckets(roster.forms, members, math.inf)
    *starts, nbytes = itertools.accumulate((plan.length * plan.dtype.itemsize for plan in plans), initial=0)
    segment = share(transport, nbytes, "backward")
    if segment is None:
        return None
    return SharedBuckets(transport, segment, roster, list(zip(plans, starts, strict=True)))


class SharedBuckets(Buckets):
    def __init__(
        self,
        transport: Transport,
        segment: Segment,
        roster: Roster,
        placed: Sequence[tuple[BucketPlan, int]],
    ) -> None:
        self._transport = transport
        self._segment = segment
        self._starts: dict[int, int] = {}
        self._chunks: list[Sequence[Tensor]] = []
        for plan, start in placed:
            width = plan.dtype.itemsize
            self._starts.update(
                zip(plan.members, (start + offset * width for offset in plan.offsets), strict=True)
            )
            lines = plan.length * width // 64
            low, high = (
                lines * index // transport.size * 64 for index in (transport.index, transport.index + 1)
            )
            for at in range(low, high, _CHUNK_BYTES):
                count = min(_CHUNK_BYTES, high - at) // width
                self._chunks.append(
                    [segment.tensor(i, start + at, count, plan.dtype) for i in range(transport.size)]
                )
        super().__init__(roster, self._starts)
        self._large = {index for index, view in self.views.items() if view.nbytes >= _MOVE_EARLY_BYTES}

    def reaction(self, share: float | None, expected_total: float) -> Reaction | None:
        return self._move_in if self._large else None

    def reduce(self, mixture: Mixture, stale: int) -> None:
        self._gather(self.views)
        self._transport.barrier("gradient all_reduce")
        self._sum_own_slice(mixture)
        # No rank may go on to change its gradients while another still reads them.
        self._transport.barrier("gradient all_reduce")

    def _make_view(self, index: int) -> Tensor:
        form = self.forms[index]
        flat = self._segment.tensor(
            self._transport.index, self._starts[index], math.prod(form.shape), form.dtype
        )
        return flat.as_strided(form.shape, form.strides).detach()

    def _move_in(self, index: int, param: Tensor) -> None:
        """Copy a large gradient while it is in the cache, and free it for the next layer's."""
        if index in self._large:
            view, gradient = self.views[index], param.grad
            if gradient is view or gradient is None or gradient.requires_grad or gradient.is_sparse:
                return
            fits = gradient.is_cpu and gradient.dtype is view.dtype and gradient.shape == view.shape
            if fits and view.data_ptr() == self._addresses[index]:
                # With several threads, torch's parallel copy is the faster.
                (publish if torch.get_num_threads() == 1 else Tensor.copy_)(view, gradient)
                param.grad = view

    def _sum_own_slice(self, mixture: Mixture) -> None:
        first_share = mixture.shares[0]
        ratios = [share / first_share for share in mixture.shares[1:]]
        factor = first_share / mixture.total
        for first, *others in self._chunks:
            total = first if first.itemsize > 2 else first.to(working_dtype(first.dtype))
            for other, ratio in zip(others, ratios, strict=True):
                total.add_(other, alpha=ratio)
            total.mul_(factor)
            if total is not first:
                first.copy_(total)
            for other in others:
                publish(other, first)
