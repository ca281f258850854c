"""Turns one model's local gradients into the mean over ranks."""

import itertools
import weakref
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from instep.ddp import backward, consistency, drift, internals, step_header
from instep.ddp.buckets.base import Options
from instep.ddp.buckets.cache import BucketCache
from instep.ddp.communicator import Communicator
from instep.ddp.embeddings import Renorming
from instep.ddp.parameters import SPARSE, Parameters
from instep.ddp.sparse import reduce_sparse
from instep.errors import Mismatch
from instep.runtime import eager

NamedTensors = Iterable[tuple[str, Tensor]]
_numbers = itertools.count()


@dataclass(slots=True)
class Mode:
    """When gradients are reduced. `no_sync` and `accumulate` set it."""

    pauses: int = 0
    """Above 0, the end of backward starts no reduction."""
    in_window: bool = False
    repeats: bool = False
    """The window has rounds of which no rank knows ahead whether they count."""
    window_share: float | None = None
    """Set while a window runs a pass whose gradients it expects to reduce as they are."""
    window_total: float = 1.0
    """The last window's total weight, which all ranks know, as a guess at the next."""


@dataclass(slots=True)
class Progress:
    """What has happened to the gradients. The step check reads it."""

    unreduced: bool = False
    stepped: bool = False
    steps: int = 0
    rounds: int = 0
    comparisons: drift.Schedule = field(default_factory=drift.Schedule)


class Reducer:
    def __init__(
        self, communicator: Communicator, model: torch.nn.Module, named: NamedTensors, options: Options
    ) -> None:
        self.number = next(_numbers)
        self.communicator, self.options = communicator, options
        self.mode, self.progress = Mode(), Progress()
        modules = model.modules() if options.broadcast_buffers else ()
        self.buffers = consistency.BufferSync(communicator, map(internals.buffer_table, modules))
        self.renorming = Renorming(model, communicator.control)
        self.model = weakref.ref(model)
        self._attach(named)

    def take(self, named: NamedTensors) -> None:
        """Be responsible for these parameters, and for no others."""
        for handle in self._handles:
            handle.remove()
        self._attach(named)

    def _attach(self, named: NamedTensors) -> None:
        self.parameters = Parameters(named)
        self._buckets = BucketCache(self.communicator, self.parameters, self.options)
        self._handles = [self._hook(index, param) for index, (_, param) in enumerate(self.parameters.alive())]
        self._backward_id: int | None = None
        self._arrivals: list[int] = []

    def set_by_hand(self, params: Iterable[Tensor]) -> list[Tensor]:
        """The parameters whose dense gradient is not one that a reduction left."""
        ours = self._buckets.current.delivered() if self._buckets.current else set()
        return [p for p in params if p.grad is not None and not p.grad.is_sparse and id(p.grad) not in ours]

    def is_idle(self) -> bool:
        """No sum is on its way, not even from a pass that failed."""
        return not self.progress.unreduced and not (self._buckets.current and self._buckets.current.sent)

    def backward_ending(self) -> None:
        if self._arrivals and self._syncs():
            self.send_rest()

    def send_rest(self, share: float = 1.0) -> None:
        """Call on each reducer of a pass or a window, before ``reduce`` on any."""
        if self._buckets.current is not None and self._may_send_ahead():
            self._buckets.current.send_rest(share, self._guess())

    def backward_ended(self) -> None:
        if self._arrivals:
            arrivals, self._arrivals = self._arrivals, []
            self._buckets.learn(arrivals)
            if self._syncs():
                self.reduce()

    def reduce(
        self,
        share: float = 1.0,
        weight: float = 1.0,
        flags: int = step_header.FRESH,
        earlier_weight: float = 0.0,
    ) -> step_header.Merged:
        """A collective. Each gradient becomes the sum over ranks of share x gradient, over all the weight."""
        if not torch.is_grad_enabled():
            return self._reduce(share, weight, flags, earlier_weight)
        with torch.no_grad():
            return self._reduce(share, weight, flags, earlier_weight)

    def _hook(self, index: int, param: Tensor) -> torch.utils.hooks.RemovableHandle:
        # Torch refuses a hook on a frozen parameter, but keeps one through freezing and unfreezing.
        trainable = param.requires_grad
        param.requires_grad_(True)
        handle = param.register_post_accumulate_grad_hook(self._on_arrival(index))
        param.requires_grad_(trainable)
        return handle  # type: ignore[no-any-return]

    def _on_arrival(self, index: int) -> Callable[[Tensor], None]:
        backward_id, cache = internals.backward_id, self._buckets

        @eager.never_compiled
        def arrived(param: Tensor) -> None:
            if backward_id() != self._backward_id:
                self._backward_began()
            self._arrivals.append(index)
            if cache.react is not None:
                cache.react(index, param)

        return arrived

    def _backward_began(self) -> None:
        self._backward_id = internals.backward_id()
        self.progress.unreduced = True
        backward.notify_at_end([self])
        share = 1.0 if self._syncs() else self.mode.window_share
        if (cache := self._buckets).current is not None:
            cache.react = cache.current.reaction(share if self._may_send_ahead() else None, self._guess())

    def _may_send_ahead(self) -> bool:
        mode, options, buckets = self.mode, self.options, self._buckets.current
        if buckets is None or (options.hook is not None and not options.hook.sends_ahead):
            return False
        if mode.in_window and (buckets.needs_total or (options.in_place and mode.repeats)):
            return False
        return self._buckets.is_settled

    def _syncs(self) -> bool:
        model = self.model()
        return not self.mode.pauses and (
            model is None or bool(vars(model).get("require_backward_grad_sync", True))
        )

    def _guess(self) -> float:
        return self.mode.window_total if self.mode.in_window else self.communicator.control.size

    def _reduce(self, share: float, weight: float, flags: int, earlier_weight: float) -> step_header.Merged:
        control, buckets, guess = self.communicator.control, self._buckets.current, self._guess()
        parameters = self.parameters
        states, moved = parameters.look()
        flags |= step_header.MOVED * moved
        sent, stale = (buckets.sent, buckets.stale(share, guess)) if buckets and buckets.sent else (0, 0)
        glimpse = drift.glimpse(parameters, self.progress.steps + self.progress.stepped)
        checksums = parameters.checksum, zlib.crc32(states), self.buffers.look(), glimpse
        merged = self._exchange(
            step_header.Header(*checksums, share, weight, sent, flags, stale), earlier_weight
        )
        counts = (
            merged.same_forms
            and merged.flags & (step_header.FRESH | step_header.SPOILED) == step_header.FRESH
        )
        has_moved = merged.flags & step_header.MOVED
        if buckets is not None:
            buckets.catch_up(merged.sent, share, guess)
        if counts and not merged.same_states:
            states = bytes(
                control.all_reduce(torch.frombuffer(bytearray(states), dtype=torch.uint8), "max").tolist()
            )
        if counts and buckets is not None and (has_moved or self._buckets.will_switch(states)):
            buckets.give_back(states, merged.mixture, merged.stale)
        if has_moved:
            self._buckets.clear()
        if not merged.same_forms:
            fix = "Move or cast it in the same way on every rank."
            consistency.require_same(control, parameters.describe(), self.communicator.name, fix)
        if not merged.same_glimpse:
            self.progress.comparisons.suspect()
        self.renorming.merge(is_local=True)
        if not counts:
            if buckets is not None:
                buckets.abandon()
            return merged
        earlier, buckets = buckets, self._buckets.choose(states)
        buckets.reduce(merged.mixture, merged.stale if buckets is earlier else 0)
        buckets.deliver(states)
        if SPARSE in states:
            for name, ref, state in zip(parameters.names, parameters.refs, states, strict=True):
                if state == SPARSE and (param := ref()) is not None:
                    param.grad = reduce_sparse(control, param, name, share / merged.mixture.total)
        self.buffers.follow(merged.same_buffers)
        self.progress.unreduced = False
        return merged

    def _exchange(self, mine: step_header.Header, earlier_weight: float) -> step_header.Merged:
        self.progress.steps += self.progress.stepped
        self.progress.stepped = False
        self.progress.rounds += 1
        self._arrivals = []
        op = "accumulate" if self.mode.in_window else "backward"
        return step_header.merge(self.meet(mine.encode(), op), earlier_weight)

    def meet(self, payload: bytes, op: str) -> list[bytes]:
        """Every rank's payload, if all are in `op` for this model after as many steps."""
        try:
            operand = f"{self.communicator.name}, after {self.progress.steps} optimizer steps"
            return self.communicator.control.all_gather_bytes(payload, op, operand)
        except Mismatch as error:
            raise Mismatch(
                f"{error} Where ranks can't run the same backward passes and steps, use instep.accumulate."
            ) from None
