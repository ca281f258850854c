"""Gradients that live in shared memory, where each rank sums a slice and writes it to all.

No other rank reads a rank's own slice, so a large gradient that lies within it stays where autograd put it.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from instep.ddp import internals
from instep.ddp.buckets.base import Buckets, Mixture, Reaction
from instep.ddp.buckets.layout import BucketPlan, plan_buckets
from instep.ddp.parameters import Parameters
from instep.runtime.reductions import working_dtype
from instep.runtime.transport import Transport
from instep.runtime.transport.layout import publish
from instep.runtime.transport.segment import Segment, share

_CHUNK_BYTES = 512 << 10
"""Small enough to stay in a core's cache between the sum and the copies."""
_LARGE_BYTES = 64 << 10


def shared_buckets(
    transport: Transport, parameters: Parameters, members: Sequence[int]
) -> "SharedBuckets | None":
    """None, on every rank, if the memory can't be had."""
    plans = plan_buckets(parameters.forms, members, math.inf)
    *starts, nbytes = itertools.accumulate((plan.length * plan.dtype.itemsize for plan in plans), initial=0)
    segment = share(transport, nbytes, "backward")
    if segment is None:
        return None
    return SharedBuckets(transport, segment, parameters, list(zip(plans, starts, strict=True)))


class SharedBuckets(Buckets):
    def __init__(
        self,
        transport: Transport,
        segment: Segment,
        parameters: Parameters,
        placed: Sequence[tuple[BucketPlan, int]],
    ) -> None:
        self._transport = transport
        self._segment = segment
        self._starts: dict[int, int] = {}
        self._chunks: list[Sequence[Tensor]] = []
        self._own: dict[int, list[Sequence[Tensor]]] = {}
        """The chunks of each large gradient within this rank's slice. The rest of the slice is in ``_chunks``."""
        self._left_in_place = WeakIdKeyDictionary()
        for plan, start in placed:
            self._place(plan, start, parameters)
        super().__init__(parameters, self._starts)
        large = {index for index, view in self.views.items() if view.nbytes >= _LARGE_BYTES}
        self._moved_early = large - self._own.keys()

    def reaction(self, share: float | None, expected_total: float) -> Reaction | None:
        return self._move_in if self._moved_early else None

    def reduce(self, mixture: Mixture, stale: int) -> None:
        kept = self._gradients_to_keep()
        self._in_place = set(kept)
        loose = self._survey([index for index in self.views if index not in kept] if kept else self.views)
        internals.copy_all(loose.targets, loose.sources)
        self._transport.barrier("gradient all_reduce")
        _sum(self._chunks, mixture)
        for index, chunks in self._own.items():
            _sum(self._with_own(chunks, kept[index]) if index in kept else chunks, mixture)
        # No rank may go on to change its gradients while another still reads them.
        self._transport.barrier("gradient all_reduce")
        self._left_in_place.update(dict.fromkeys(kept.values()))

    def delivered(self) -> set[int]:
        return super().delivered() | set(map(id, self._left_in_place))

    def _place(self, plan: BucketPlan, start: int, parameters: Parameters) -> None:
        width, me = plan.dtype.itemsize, self._transport.index
        lines = plan.length * width // 64
        low, high = (start + lines * index // self._transport.size * 64 for index in (me, me + 1))
        for index, offset in zip(plan.members, plan.offsets, strict=True):
            self._starts[index] = at = start + offset * width
            nbytes = math.prod(parameters.forms[index].shape) * width
            if nbytes >= _LARGE_BYTES and low <= at <= high - nbytes:
                self._chunks += self._cut(low, at, plan.dtype)
                self._own[index] = self._cut(at, at + nbytes, plan.dtype)
                self._segment.release(me, at, nbytes)
                low = at + nbytes
        self._chunks += self._cut(low, high, plan.dtype)

    def _cut(self, low: int, high: int, dtype: torch.dtype) -> list[Sequence[Tensor]]:
        """Chunks, each with a tensor for every rank."""
        ranks = range(self._transport.size)
        counts = (
            (at, min(_CHUNK_BYTES, high - at) // dtype.itemsize) for at in range(low, high, _CHUNK_BYTES)
        )
        return [[self._segment.tensor(rank, at, count, dtype) for rank in ranks] for at, count in counts]

    def _gradients_to_keep(self) -> dict[int, Tensor]:
        """The gradients in this rank's slice that share no memory, and so can be reduced in place."""
        kept: dict[int, tuple[int, Tensor]] = {}
        for index in self._own:
            view, gradient = self.views[index], self.parameters.gradient(index)
            if (
                gradient is not None
                and _can_stand_for(gradient, view)
                and view.data_ptr() == self._addresses[index]
            ):
                kept[id(gradient)] = index, gradient
        return dict(kept.values())

    def _with_own(self, chunks: Sequence[Sequence[Tensor]], gradient: Tensor) -> Iterable[Sequence[Tensor]]:
        me = self._transport.index
        runs = gradient.as_strided((gradient.numel(),), (1,)).split(_CHUNK_BYTES // gradient.itemsize)
        return ((*chunk[:me], run, *chunk[me + 1 :]) for chunk, run in zip(chunks, runs, strict=True))

    def _make_view(self, index: int) -> Tensor:
        form = self.forms[index]
        flat = self._segment.tensor(
            self._transport.index, self._starts[index], math.prod(form.shape), form.dtype
        )
        return flat.as_strided(form.shape, form.strides).detach()

    def _move_in(self, index: int, param: Tensor) -> None:
        """Copy a large gradient while it is in the cache, and free it for the next layer's."""
        if index in self._moved_early:
            view, gradient = self.views[index], param.grad
            if gradient is view or gradient is None or gradient.requires_grad or gradient.is_sparse:
                return
            fits = gradient.is_cpu and gradient.dtype is view.dtype and gradient.shape == view.shape
            if fits and view.data_ptr() == self._addresses[index]:
                # With several threads, torch's parallel copy is the faster.
                (publish if torch.get_num_threads() == 1 else Tensor.copy_)(view, gradient)
                param.grad = view


def _can_stand_for(gradient: Tensor, view: Tensor) -> bool:
    if gradient is view or type(gradient) is not Tensor or gradient.layout is not torch.strided:
        return False
    plain = gradient.is_cpu and not (gradient.requires_grad or gradient.is_conj() or gradient.is_neg())
    same_form = gradient.dtype is view.dtype and (gradient.shape, gradient.stride()) == (
        view.shape,
        view.stride(),
    )
    return plain and same_form and not gradient.is_inference() and internals.alone_in_its_memory(gradient)


def _sum(chunks: Iterable[Sequence[Tensor]], mixture: Mixture) -> None:
    first_share = mixture.shares[0]
    ratios = [share / first_share for share in mixture.shares[1:]]
    factor = first_share / mixture.total
    for first, *others in chunks:
        total = first if first.itemsize > 2 else first.to(working_dtype(first.dtype))
        for other, ratio in zip(others, ratios, strict=True):
            if ratio == 1:
                total.add_(other)
            else:
                total.add_(other, alpha=ratio)
        total.mul_(_scalar(factor, total.dtype))
        if total is not first:
            first.copy_(total)
        for other in others:
            publish(other, first)


@functools.lru_cache(maxsize=8)
def _scalar(value: float, dtype: torch.dtype) -> Tensor:
    """Torch would wrap and cast a plain number for each chunk, which takes as long as multiplying by it."""
    return torch.tensor(value, dtype=dtype, device="cpu")
