"""Gradient buckets for torch.distributed, sent while backward still runs.

Sending ahead is a guess that a bucket is complete, and never touches ``p.grad``. A wrong guess (a parameter
that re-entrant checkpointing reaches again, a pass that failed) costs a second reduction, and nothing else.
That takes a second copy of the gradients. Summing in place does without, so there a wrong guess is an error.
"""

import collections
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from instep.ddp import internals
from instep.ddp.buckets.base import Buckets, Mixture, Options, Reaction
from instep.ddp.buckets.hooked import GradBucket
from instep.ddp.buckets.layout import BucketPlan
from instep.ddp.communicator import Communicator
from instep.ddp.parameters import DENSE, Parameters
from instep.errors import InstepError
from instep.runtime.transport.base import Pending

_PASSES_REMEMBERED = 8
_ONE_PASS_BYTES = 64 << 10


@dataclass(slots=True, eq=False)
class _Bucket:
    plan: BucketPlan
    flat: Tensor
    narrow: Tensor | None
    """The copy that travels, under ``comm_dtype``."""
    awaited: int = 0
    """Gradients still expected in this pass."""
    streams: set[torch.Stream] = field(default_factory=set)
    flight: "_Flight | None" = None


@dataclass(slots=True)
class _Flight:
    work: Pending
    payload: Tensor
    factor: float
    gradients: list[Tensor | None]
    versions: list[int]
    outdated: bool = False


class WireBuckets(Buckets):
    def __init__(
        self,
        communicator: Communicator,
        parameters: Parameters,
        plans: Sequence[BucketPlan],
        options: Options,
    ) -> None:
        """``plans`` are in the order of sending, which is the same on all ranks."""
        self._communicator, self._options = communicator, options
        self._buckets = [_allocate(plan, options.comm_dtype) for plan in plans]
        for plan in plans if options.hook is None else ():
            communicator.prepare_sums(plan.device)
        self._bucket_of = {index: bucket for bucket in self._buckets for index in bucket.plan.members}
        self._offsets = {i: at for plan in plans for i, at in zip(plan.members, plan.offsets, strict=True)}
        self._overlaps = all(communicator.can_overlap(plan.device) for plan in plans)
        self._may_block = options.hook is not None or any(communicator.holds_device(p.device) for p in plans)
        self.needs_total = options.hook is not None or any(
            self._is_summed_in_place(bucket) and bucket.flat.dtype == torch.float16
            for bucket in self._buckets
        )
        self._history: collections.deque[list[int]] = collections.deque(maxlen=_PASSES_REMEMBERED)
        self._factor = self._guess = 1.0
        # A model on several devices runs its hooks on several threads.
        self._sending = threading.Lock()
        super().__init__(parameters, self._bucket_of)

    def reaction(self, share: float | None, expected_total: float) -> Reaction | None:
        if share is None or not self._overlaps or not self._history:
            return self._move_in if self._options.in_place else None
        self._factor = self._factor_for(share, expected_total)
        return self._arrived

    def learn(self, arrivals: Sequence[int]) -> None:
        counts = collections.Counter(map(self._bucket_of.get, arrivals))
        self._history.append([counts[bucket] for bucket in self._buckets])
        for bucket, seen in zip(self._buckets, zip(*self._history, strict=True), strict=True):
            bucket.awaited = max(*seen, len(bucket.plan.members) * self._options.sends_once)

    def stale(self, share: float, expected_total: float) -> int:
        factor = self._factor_for(share, expected_total)
        return sum(
            1 << n for n, bucket in enumerate(self._buckets[: self.sent]) if self._is_stale(bucket, factor)
        )

    def catch_up(self, sent: int, share: float, expected_total: float) -> None:
        self._guess = self._divisor(expected_total)
        while self.sent < sent:
            self._send(self._buckets[self.sent], self._factor_for(share, expected_total))
            self.sent += 1

    def send_rest(self, share: float, expected_total: float) -> None:
        # A rank that sent ahead may be stuck in backward until all have: loading a kernel, freeing cached
        # memory and cuDNN's benchmark each wait for the whole GPU. It can't tell the others to catch up.
        # A hook may wait for anything.
        if self._overlaps and self._may_block:
            with torch.no_grad():
                self.catch_up(len(self._buckets), share, expected_total)

    def reduce(self, mixture: Mixture, stale: int) -> None:
        self._require_unspoilt(stale)
        divisor = self._divisor(mixture.total)
        factor = self._factor_for(mixture.shares[self._communicator.control.index], mixture.total)
        divisors = []
        for number, bucket in enumerate(self._buckets):
            flight = bucket.flight
            # In float16, whose range is narrow, another divisor does change bits.
            off_scale = (
                divisor != self._guess and flight is not None and flight.payload.dtype == torch.float16
            )
            if flight is None or stale >> number & 1 or off_scale:
                self._land(bucket)
                self._send(bucket, factor)
                divisors.append(divisor)
            else:
                divisors.append(self._guess)
        for bucket, used in zip(self._buckets, divisors, strict=True):
            self._take_result(bucket, used / mixture.total)
        self.sent = 0

    def give_back(self, states: bytes, mixture: Mixture, stale: int) -> None:
        self._require_unspoilt(stale)
        for bucket in filter(self._is_summed_in_place, self._buckets[: self.sent]):
            self._take_result(bucket, self._guess / sum(mixture.shares))
            for index in bucket.plan.members:
                param = self.parameters.refs[index]()
                if states[index] == DENSE and param is not None and _fits(self.views[index], param):
                    param.grad = self.views[index]

    def abandon(self) -> None:
        for bucket in self._buckets:
            self._land(bucket)
        self.sent = 0

    def _divisor(self, total: float) -> float:
        """A power of two keeps a sum in range on the wire, and changes no bits. A hook's state needs steady units."""
        return total if self._options.hook else 2.0 ** math.ceil(math.log2(total))

    def _factor_for(self, share: float, total: float) -> float:
        """A hook averages, where all else sums."""
        return share * (self._communicator.control.size if self._options.hook else 1) / self._divisor(total)

    def _is_summed_in_place(self, bucket: _Bucket) -> bool:
        return self._options.in_place and bucket.narrow is None

    def _require_unspoilt(self, stale: int) -> None:
        for number, bucket in enumerate(self._buckets):
            if stale >> number & 1 and self._is_summed_in_place(bucket):
                self.abandon()
                raise InstepError(
                    f"Gradients in the bucket of {self.parameters.names[bucket.plan.members[0]]} changed on some rank"
                    " while they were summed in place: a backward pass failed, reached them more often than before, or"
                    " a hook edited them. Call zero_grad() to drop this step, or leave out gradient_as_bucket_view."
                )

    def _make_view(self, index: int) -> Tensor:
        form = self.forms[index]
        view = self._bucket_of[index].flat.as_strided(form.shape, form.strides, self._offsets[index])
        # With a version counter of its own, only the script's changes count, and not those of the sum.
        return view.data if self._options.in_place else view.detach()

    def _move_in(self, index: int, param: Tensor) -> None:
        view, gradient = self.views.get(index), param.grad
        if view is None or gradient is view or gradient is None or gradient.is_sparse:
            return
        if _fits(view, gradient) and view.data_ptr() == self._addresses[index]:
            param.grad = view.copy_(gradient.detach())

    def _arrived(self, index: int, param: Tensor) -> None:
        bucket = self._bucket_of.get(index)
        if bucket is None:
            return
        if bucket.flight is not None:
            bucket.flight.outdated = True
        elif self._options.in_place:
            self._move_in(index, param)
        if not param.is_cpu:
            bucket.streams.add(torch.accelerator.current_stream(param.device))
        bucket.awaited -= 1
        if bucket.awaited <= 0:
            # The script's hook may be about to edit this gradient, and through `.data` no version would show it.
            held = bucket if internals.count_gradient_hooks(param) > 1 else None
            with self._sending, torch.no_grad():
                for ready in self._buckets[self.sent :]:
                    if ready.awaited > 0 or ready is held:
                        break
                    self._send(ready, self._factor)
                    self.sent += 1

    def _send(self, bucket: _Bucket, factor: float) -> None:
        if bucket.streams and bucket.plan.device.type != "cpu":
            current = torch.accelerator.current_stream(bucket.plan.device)
            for stream in bucket.streams - {current}:
                current.wait_stream(stream)
        bucket.streams.clear()
        payload = self._fill(bucket, factor)
        gradients = [self.parameters.gradient(index) for index in bucket.plan.members]
        versions = list(map(internals.version, gradients))
        bucket.flight = _Flight(self._start(bucket, payload), payload, factor, gradients, versions)

    def _fill(self, bucket: _Bucket, factor: float) -> Tensor:
        """What is to travel: the local gradients times ``factor``."""
        loose, flat = self._survey(bucket.plan.members), bucket.flat
        if bucket.narrow is None and not loose.aliased and _suits_one_pass(flat, loose.sources):
            for target, source in zip(loose.targets, loose.sources, strict=True):
                torch.mul(source, factor, out=target)
            return flat
        internals.copy_all(loose.targets, loose.sources)
        if bucket.narrow is not None:
            return torch.mul(flat, factor, out=bucket.narrow)
        if loose.aliased and not self._options.in_place:
            return flat * factor
        return flat if factor == 1 else flat.mul_(factor)

    def _start(self, bucket: _Bucket, payload: Tensor) -> Pending:
        if self._options.hook is None:
            return self._communicator.start_sum(payload)
        number, is_last = self._buckets.index(bucket), bucket is self._buckets[-1]
        given = GradBucket(number, is_last, payload.detach(), bucket.plan, self.parameters)
        return self._options.hook.start(given, self._communicator)

    def _land(self, bucket: _Bucket) -> Tensor | None:
        flight, bucket.flight = bucket.flight, None
        if flight is None:
            return None
        result = self._communicator.wait(flight.work, bucket.plan.device)
        return flight.payload if self._options.hook is None else _checked(result, flight.payload)

    def _take_result(self, bucket: _Bucket, scale: float) -> None:
        payload = self._land(bucket)
        if payload is not None and payload.data_ptr() != bucket.flat.data_ptr():
            bucket.flat.copy_(payload)
        if scale != 1:
            bucket.flat.mul_(scale)

    def _is_stale(self, bucket: _Bucket, factor: float) -> bool:
        flight = bucket.flight
        if flight is None or flight.outdated or flight.factor != factor:
            return True
        return any(
            self.parameters.gradient(index) is not gradient or internals.version(gradient) != version
            for index, gradient, version in zip(
                bucket.plan.members, flight.gradients, flight.versions, strict=True
            )
        )


def _suits_one_pass(flat: Tensor, sources: Sequence[Tensor]) -> bool:
    """Scaling while copying takes a call for each gradient, which is too dear for small ones, and on a GPU."""
    if not flat.is_cpu or flat.nbytes < _ONE_PASS_BYTES * len(sources):
        return False
    return all(source.is_cpu and source.dtype is flat.dtype for source in sources)


def _fits(view: Tensor, other: Tensor) -> bool:
    return (view.dtype, view.device, view.shape) == (other.dtype, other.device, other.shape)


def _checked(result: object, payload: Tensor) -> Tensor:
    """A hook may hand on the future of a collective, whose value is a list."""
    result = result[0] if isinstance(result, list) and result else result
    if not isinstance(result, Tensor) or result.shape != payload.shape:
        raise InstepError(
            "The future from comm_hook has to hold one tensor, in the shape of bucket.buffer()."
        )
    return result


def _allocate(plan: BucketPlan, comm_dtype: torch.dtype | None) -> _Bucket:
    with torch.inference_mode(False):
        flat = torch.zeros(plan.length, dtype=plan.dtype, device=plan.device)
        narrows = comm_dtype and plan.dtype.is_floating_point and comm_dtype.itemsize < plan.dtype.itemsize
        return _Bucket(plan, flat, torch.zeros_like(flat, dtype=comm_dtype) if narrows else None)
