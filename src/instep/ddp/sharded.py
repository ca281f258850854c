"""An optimizer of which each rank keeps the state, and does the work, for one part of the parameters."""

import collections
import warnings
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, optim
from torch.optim.optimizer import ParamsT

from instep.ddp import guard, partition, registry, sameness, sharded_state
from instep.ddp.layout import form_of
from instep.ddp.link import Link
from instep.ddp.partition import Piece
from instep.ddp.sharded_state import is_whole, laid_out_like, run_of
from instep.dist import eager, runtime
from instep.dist.members import Group, members_of
from instep.errors import InstepError

# These update each element by itself, so a tensor may be cut anywhere. A subclass might not.
_ELEMENTWISE = {
    getattr(optim, name)
    for name in "SGD Adam AdamW Adamax NAdam RAdam RMSprop Adagrad Adadelta Rprop ASGD".split()  # noqa: SIM905
}


def shard_optimizer(
    optimizer_class: Callable[..., optim.Optimizer], params: ParamsT, *, group: Group = None, **options: Any
) -> optim.Optimizer:
    """Like ``optimizer_class(params, **options)``, with 1/N of the state and of the work on each rank.

    ``step`` and ``state_dict`` are collectives. With one rank, this is the plain optimizer.
    """
    if not callable(optimizer_class):
        raise InstepError(
            f"instep.shard_optimizer takes a class such as torch.optim.AdamW, not a {type(optimizer_class).__name__} "
            "object. Pass the class, the parameters and the options."
        )
    if len(members_of(group, "instep.shard_optimizer").ranks) == 1:
        return optimizer_class(params, **options)
    if optim.LBFGS in getattr(optimizer_class, "__mro__", ()):
        warnings.warn(
            "L-BFGS couples all parameters, so every rank keeps the whole of its state.", stacklevel=2
        )
        return optimizer_class(params, **options)
    return ShardedOptimizer(
        optimizer_class, params, Link("optimizer", group, "instep.shard_optimizer"), options
    )


class ShardedOptimizer(optim.Optimizer):
    """``param_groups`` hold the real parameters with their whole gradients, so that schedulers, clipping and
    scalers work as ever. ``state`` is this rank's part."""

    def __init__(
        self,
        optimizer_class: Callable[..., optim.Optimizer],
        params: ParamsT,
        link: Link,
        options: dict[str, Any],
    ) -> None:
        self._link = link
        self._may_cut = getattr(optimizer_class, "func", optimizer_class) in _ELEMENTWISE
        self._params: list[Tensor] = []
        self._pieces: list[list[Piece]] = [[] for _ in link.control.ranks]
        self._mine: dict[Piece, Tensor] = {}
        """What the inner optimizer steps: the parameter itself, or a view of a part. In the inner order."""
        self._cut_strides: dict[int, tuple[int, ...]] = {}
        self._built = self._has_stepped = False
        super().__init__(params, {})
        self._inner = optimizer_class([self._share_out(group) for group in self.param_groups], **options)
        self._built = True
        self.defaults, self.state = self._inner.defaults, self._inner.state
        _copy_options(self._inner, self)
        guard.exempt.add(self._inner)
        runtime.on_shutdown(link.close)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._built:
            self._inner.add_param_group(self._share_out(self.param_groups[-1]))

    @eager.never_inlined
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        stepping = bytes(param.grad is not None for param in self._params)
        samples = self._link.control.all_gather_bytes(
            b"" if self._has_stepped else self._sample_of_gradients(),
            "optimizer.step",
            f"{self._link.name}, {sum(stepping)} gradients, set {zlib.crc32(stepping):08x}",
        )
        self._has_stepped |= any(stepping)
        if len(set(samples)) > 1:
            warnings.warn(
                "The ranks' gradients differ, so each part of the model learns from one rank's data alone. "
                "instep.shard_optimizer doesn't average them: pass the model to instep.replicate.",
                stacklevel=2,
            )
        cut = self._bind_pieces()
        _copy_options(self, self._inner)
        self._inner.step()
        _copy_options(self._inner, self)
        for part in cut:
            part.grad = None
        self._link.spread([[self._part(p) for p in pieces if stepping[p.param]] for pieces in self._pieces])
        return loss

    def state_dict(self) -> dict[str, Any]:
        """A collective: the whole state, on the CPU, as the plain optimizer would give it."""
        self._check_strides()
        mine = {piece: self.state[part] for piece, part in self._mine.items() if part in self.state}
        whole = sharded_state.gather(self._link, self._params, mine)
        self.state = collections.defaultdict(
            dict, {self._params[index]: state for index, state in whole.items()}
        )
        try:
            return super().state_dict()
        finally:
            self.state = self._inner.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's part of a whole state, saved on any number of ranks or by the plain optimizer."""
        saved: dict[str, Any] = {}

        def keep_state_back(_: optim.Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            # Torch checks and loads the groups, but would also move all of the state to the device.
            saved.update(given)
            return given | {"state": {}}

        try:
            with self.register_load_state_dict_pre_hook(keep_state_back):
                super().load_state_dict(state_dict)
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            for part in self._bind_pieces():
                part.grad = None
            _copy_options(self, self._inner)
            state = {
                number: sharded_state.cut(saved["state"][keys[piece.param]], piece, self._params[piece.param])
                for number, piece in enumerate(self._mine)
                if keys[piece.param] in saved["state"]
            }
            self._inner.load_state_dict(self._inner.state_dict() | {"state": state})
            _copy_options(self._inner, self)
        finally:
            self.state = self._inner.state

    def __getstate__(self) -> NoReturn:
        raise InstepError(
            "A sharded optimizer can't be pickled or copied. Save its state_dict(), on every rank."
        )

    def _share_out(self, group: dict[str, Any]) -> dict[str, Any]:
        """Partition a new group, and return the inner optimizer's."""
        new = dict(enumerate(group["params"], len(self._params)))
        self._params += group["params"]
        lines = sameness.describe(
            "parameter", ((f"#{index}", form_of(param)) for index, param in new.items())
        )
        lines.append(f"{sum(param.requires_grad for param in new.values())} trainable parameters")
        fix = "Give it the same parameters in the same order."
        sameness.require_same(self._link.control, lines, "instep.shard_optimizer", fix)
        # Frozen parameters have no state yet, so they must not count against the others.
        kinds: dict[tuple[bool, torch.dtype, bool], dict[int, int]] = {}
        for index, param in new.items():
            may_cut = self._may_cut and form_of(param).strides == param.stride()
            kinds.setdefault((param.requires_grad, param.dtype, may_cut), {})[index] = param.numel()
        parts = []
        for (trainable, _, may_cut), sizes in kinds.items():
            if may_cut:
                pieces = partition.cut_evenly(sizes, len(self._pieces))
            else:
                pieces = partition.deal_whole(sizes, [self._load(owned, trainable) for owned in self._pieces])
            for piece in pieces:
                self._pieces[piece.owner].append(piece)
                if not is_whole(piece, new[piece.param]):
                    self._cut_strides[piece.param] = new[piece.param].stride()
                if piece.owner == self._link.control.index:
                    self._mine[piece] = self._part(piece)
                    parts.append(self._mine[piece])
        return _options_of(group) | {"params": parts}

    def _sample_of_gradients(self) -> bytes:
        """Of those that no reducer vouches for, as under stock DDP. It synchronises a GPU."""
        gradients = [p.grad for p in self._params if p.grad is not None and registry.owner_of(p) is None]
        # Unlike a sum, a maximum doesn't depend on the kernel or the number of threads.
        peaks = [g.real.max().item() for g in gradients[-8:] if not g.is_sparse and g.numel()]
        return repr(peaks).encode()

    def _load(self, pieces: list[Piece], trainable: bool) -> int:
        return sum(p.stop - p.start for p in pieces if self._params[p.param].requires_grad == trainable)

    def _part(self, piece: Piece) -> Tensor:
        param = self._params[piece.param]
        return run_of(param, piece) if piece.param in self._cut_strides else param

    def _bind_pieces(self) -> list[Tensor]:
        """Point the parts of cut parameters at today's weights and gradients, and return them."""
        self._check_strides()
        cut = [(piece, part) for piece, part in self._mine.items() if piece.param in self._cut_strides]
        for piece, part in cut:
            param = self._params[piece.param]
            part.data = run_of(param, piece)
            part.grad = None if param.grad is None else run_of(laid_out_like(param, param.grad), piece)
        return [part for _, part in cut]

    def _check_strides(self) -> None:
        if any(self._params[index].stride() != strides for index, strides in self._cut_strides.items()):
            raise InstepError(
                "A parameter's memory format changed after instep.shard_optimizer. Change it before that call."
            )


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _copy_options(source: optim.Optimizer, target: optim.Optimizer) -> None:
    for given, taken in zip(source.param_groups, target.param_groups, strict=True):
        taken.update(_options_of(given))
