"""What both kinds of gradient bucket have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from instep.ddp.buckets.hooked import Hooked
from instep.ddp.parameters import DENSE, Parameters

Reaction = Callable[[int, Tensor], None]


@dataclass(frozen=True, slots=True)
class Mixture:
    """The reduced gradient is the sum of each rank's gradient times its share, over the total."""

    shares: Sequence[float]
    total: float


@dataclass(frozen=True, slots=True)
class Options:
    bucket_mb: float | None
    comm_dtype: torch.dtype | None
    broadcast_buffers: bool
    sparse_ids: frozenset[int]
    """The parameters of modules that give sparse gradients, which need no room in a bucket."""
    hook: Hooked | None = None
    in_place: bool = False

    @property
    def sends_once(self) -> bool:
        """A hook may have state, and a sum in place leaves nothing to send again."""
        return self.hook is not None or self.in_place


class Loose(NamedTuple):
    """Gradients that have yet to be copied into their views."""

    targets: list[Tensor]
    sources: list[Tensor]
    aliased: bool
    """Some other gradient lives in its view already."""


class Buckets(ABC):
    """Flat memory for some parameters' dense gradients. After a reduction ``p.grad`` may be a view of it."""

    sent = 0
    """How many buckets this rank has sent ahead, during backward."""
    needs_total = False
    """A window's total weight can't be guessed: a bad guess may leave float16's range, and nothing is sent twice."""

    def __init__(self, parameters: Parameters, members: Iterable[int]) -> None:
        self.parameters = parameters
        self.forms = parameters.forms
        self._in_place: Container[int] = ()
        """Those whose gradient the last reduction summed where it was."""
        with torch.inference_mode(False):
            self.views = {index: self._make_view(index) for index in members}
        self._addresses = {index: view.data_ptr() for index, view in self.views.items()}

    @abstractmethod
    def reaction(self, share: float | None, expected_total: float) -> Reaction | None:
        """What to do when a gradient arrives. ``share`` is None if no reduction follows this pass."""

    @abstractmethod
    def reduce(self, mixture: Mixture, stale: int) -> None:
        """Make the reduced gradients ready to deliver. A set bit in ``stale`` voids what was sent ahead."""

    @abstractmethod
    def _make_view(self, index: int) -> Tensor: ...

    def deliver(self, states: bytes) -> None:
        """Give the reduced gradients to the parameters that have one on some rank."""
        refs, in_place = self.parameters.refs, self._in_place
        for index, view in self.views.items():
            if states[index] == DENSE and index not in in_place and (param := refs[index]()) is not None:
                param.grad = view

    def delivered(self) -> set[int]:
        """The ids of the gradients that reductions have left."""
        return set(map(id, self.views.values()))

    def stale(self, share: float, expected_total: float) -> int:
        """A bit for each bucket that was sent ahead with something other than this rank's final gradients."""
        return 0

    def catch_up(self, sent: int, share: float, expected_total: float) -> None:  # noqa: B027
        """Send what other ranks have sent ahead."""

    def send_rest(self, share: float, expected_total: float) -> None:  # noqa: B027
        """Send whatever another rank may need in order to reach the end of its backward pass."""

    def give_back(self, states: bytes, mixture: Mixture, stale: int) -> None:  # noqa: B027
        """Before other buckets take over a round: leave local gradients with the same mean as those that were sent."""

    def abandon(self) -> None:  # noqa: B027
        """End the round without a result."""

    def learn(self, arrivals: Sequence[int]) -> None:  # noqa: B027
        """Take note of the gradients that a whole backward pass brought, in order."""

    def _survey(self, members: Iterable[int]) -> Loose:
        """Find the local gradients that are not in their views yet, and zero the views that get none."""
        views, addresses, refs, forms = self.views, self._addresses, self.parameters.refs, self.forms
        targets, sources, aliased = [], [], False
        for index in members:
            view, address, param = views[index], addresses[index], refs[index]()
            gradient = None if param is None else param.grad
            # model.to() and `p.grad.data = ...` point the view object itself at other memory.
            if view.data_ptr() != address:
                view = views[index] = self._make_view(index)
                address = addresses[index] = view.data_ptr()
            if gradient is view:
                aliased = True
            elif gradient is None or gradient.shape != forms[index].shape:
                view.zero_()
            elif gradient.is_sparse:
                targets.append(view)
                sources.append(gradient.to_dense())
            elif gradient.data_ptr() == address:
                aliased = True
                if gradient.stride() != view.stride():
                    view.copy_(gradient.clone())
            else:
                targets.append(view)
                sources.append(gradient)
        return Loose(targets, sources, aliased)
