"""Finds where a rank's state differs from rank 0's, so that only those parts are stored again.

Nothing is taken to be replicated: BatchNorm statistics, running sums and pipeline stages all differ by rank.
"""

import ctypes
import hashlib
import io
from collections.abc import Iterator
from typing import Any

import torch

from instep.checkpoint.values import is_dense

Keys = tuple[Any, ...]
Patch = list[tuple[Keys, Any]]
"""Values to put at paths of dict keys. The empty path stands for the whole tree."""

_ROW_WORDS = 1021  # a prime, so that rows don't line up with a weight matrix's
_DIRECT_BYTES = 1 << 16


def leaves(tree: Any, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if isinstance(tree, dict) and tree:
        for key, member in tree.items():
            yield from leaves(member, (*path, key))
    else:
        yield path, tree


def fingerprints(tree: Any) -> list[bytes]:
    """One for the tree's outline, then one for each leaf."""
    found = dict(leaves(tree))
    return [digest(repr(list(found))), *map(digest, found.values())]


def patch_for(tree: Any, ours: list[bytes], reference: list[bytes]) -> Patch:
    """What turns the tree with the ``reference`` fingerprints into this one."""
    if ours[0] != reference[0]:
        return [((), tree)]
    pairs = zip(leaves(tree), ours[1:], reference[1:], strict=True)
    return [leaf for leaf, mine, theirs in pairs if mine != theirs]


def apply_patch(tree: Any, patch: Patch) -> Any:
    for path, value in patch:
        if not path:
            return value
        parent = tree
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = value
    return tree


def digest(value: Any) -> bytes:
    return hashlib.blake2b(_content(value), digest_size=8).digest()


def _content(value: Any) -> bytes:
    if is_dense(value):
        return f"{value.dtype}{value.shape}".encode() + _summary(value)
    if type(value) in (list, tuple):
        return b"".join(map(digest, value))
    if isinstance(value, dict):
        return digest(list(value.items()))
    if value is None or isinstance(value, (int, float, str)):
        return repr(value).encode()
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _summary(tensor: torch.Tensor) -> bytes:
    """A small tensor's bytes. A large one is summed by row and by column, on its device at memory speed."""
    data = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    data = data.view(torch.uint8)
    if data.numel() > _DIRECT_BYTES:
        if data.storage_offset() % 4:
            data = data.clone()
        whole_rows = data.numel() - data.numel() % (4 * _ROW_WORDS)
        rows = data[:whole_rows].view(torch.int32).view(-1, _ROW_WORDS)
        sums = torch.cat([rows.sum(dim, dtype=torch.int32) for dim in (0, 1)])
        data = torch.cat([sums.view(torch.uint8), data[whole_rows:]])
    data = data.cpu()
    return ctypes.string_at(data.data_ptr(), data.numel())
