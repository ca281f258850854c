"""Stops glibc from handing back, after each step, the memory that the next step needs again."""

import ctypes
import functools
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_MMAP_THRESHOLD = 32 << 20


@functools.cache
def keep_freed_memory() -> None:
    """Let the heap keep up to 1 GiB of freed gradients and activations, unless the user has tuned it.

    Otherwise their pages are faulted in and zeroed anew in every step. Peak memory stays the same.
    """
    tuned = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # Setting one threshold freezes the other, which glibc would have raised to this by itself.
    if libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD):
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
