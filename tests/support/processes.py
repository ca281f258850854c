"""Finds the processes that a test leaves behind."""

import contextlib
import ctypes
import sys

import psutil

long_lived = set()
"""Ids of processes that outlive a test on purpose. They and their descendants are not leaks."""


def adopt_orphans():
    """Become the parent of every orphan below this process, so that none can hide by detaching."""
    if sys.platform == "linux":
        pr_set_child_subreaper = 36
        ctypes.CDLL(None).prctl(pr_set_child_subreaper, 1, 0, 0, 0)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants():
    found = []
    for child in psutil.Process().children():
        if child.pid not in long_lived:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child, *child.children(recursive=True)]
    return found


def survivors(within_s=0.0):
    """The descendants that still run after up to `within_s`."""
    psutil.wait_procs(descendants(), timeout=within_s)
    return [process for process in descendants() if is_alive(process)]


def kill_survivors(within_s):
    """End what is left, and return its command lines."""
    left = survivors(within_s)
    commands = []
    for process in left:
        with contextlib.suppress(psutil.NoSuchProcess):
            commands.append(f"{process.pid}: {' '.join(process.cmdline())}")
            process.kill()
    psutil.wait_procs(left, timeout=5)
    return commands
