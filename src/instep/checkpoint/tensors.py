"""The tensors in an encoded tree, and their bytes."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from instep.checkpoint.values import is_dense, like

# Only ever sliced. ctypes would make a class for each length, and NumPy may be missing.
_ADDRESS_SPACE = memoryview((ctypes.c_char * (1 << 62)).from_address(1)).cast("B")


def tensors_in(tree: Any) -> list[Tensor]:
    if is_dense(tree):
        return [tree]
    if isinstance(tree, dict):
        return [tensor for member in tree.values() for tensor in tensors_in(member)]
    if type(tree) is list or type(tree) is tuple:
        return [tensor for member in tree for tensor in tensors_in(member)]
    return []


def size_of(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(tree))


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A tree with new containers, and ``change`` applied to all that they hold."""
    if type(tree) is list or type(tree) is tuple:
        return type(tree)([mapped(member, change) for member in tree])
    if isinstance(tree, dict) and type(tree).__module__ in ("builtins", "collections"):
        return like(tree, {key: mapped(member, change) for key, member in tree.items()})
    return change(tree)


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tied tensors."""
    bits = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), bits


def gapless(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its values aren't one run of memory. Channels-last weights are such a run."""
    if tensor.is_conj() or tensor.is_neg():
        return tensor.new_empty_strided(tensor.shape, gapless_strides(tensor)).copy_(tensor)
    return tensor if tensor.is_contiguous() or _is_one_run(tensor) else tensor.contiguous()


def is_gapless(tensor: Tensor) -> bool:
    return not (tensor.is_conj() or tensor.is_neg()) and (tensor.is_contiguous() or _is_one_run(tensor))


def gapless_strides(tensor: Tensor) -> tuple[int, ...]:
    """Those of ``gapless(tensor)``, found without a look at its values."""
    if tensor.is_contiguous() or _is_one_run(tensor):
        return tensor.stride()
    return torch.empty(tensor.shape, device="meta").stride()


def _is_one_run(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def flat(tensor: Tensor) -> Tensor:
    """A gapless tensor's values in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,))


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a gapless CPU tensor, which the caller has to keep alive."""
    start = tensor.data_ptr() - 1
    return _ADDRESS_SPACE[start : start + tensor.nbytes]


def compact(tree: Any, to_cpu: bool) -> Any:
    """A tree that is ready for ``torch.save``. It shares memory with the given one, and tied tensors stay tied."""
    copies: dict[object, Tensor] = {}

    def change(node: Any) -> Any:
        if not is_dense(node):
            return node
        if (key := identity(node)) not in copies:
            # torch.save writes a view's whole storage, such as the flat buffer under a parameter.
            is_view = node.untyped_storage().nbytes() > node.nbytes
            copies[key] = node.to("cpu" if to_cpu else node.device, copy=is_view)
        return copies[key]

    return mapped(tree, change)


def empty(shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: torch.dtype) -> Tensor:
    if strides is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
