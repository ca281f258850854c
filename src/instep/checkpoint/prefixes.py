"""Removes what stock DDP and ``torch.compile`` add to the names in a model's state."""

import re
from collections.abc import Callable

_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")


def without_prefixes(names: list[str]) -> list[str]:
    """``_orig_mod.`` goes wherever it stands, since blocks may be compiled one by one.

    ``module.`` goes only from the front, and only if all names have it: it may be a layer's real name.
    """
    bare = list(map(stripper(names), names))
    return bare if len(set(bare)) == len(names) else names


def stripper(names: list[str]) -> Callable[[str], str]:
    """The function that takes the prefixes off ``names``."""
    uncompiled = [_COMPILED.sub("", name) for name in names]
    wrappers = ""
    while uncompiled and all(name.startswith(f"{wrappers}module.") for name in uncompiled):
        wrappers += "module."
    return lambda name: _COMPILED.sub("", name).removeprefix(wrappers)
