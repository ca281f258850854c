"""What processes have used, more finely than clock ticks and resident sizes tell."""

import ctypes
import sys
import time

import psutil


def memory_bytes(process: psutil.Process) -> int:
    """The proportional set size, in which processes that share a page each count their part of it."""
    found = process.memory_full_info()
    return int(getattr(found, "pss", found.rss))


def cpu_s(process: psutil.Process) -> float:
    clock = ctypes.c_int()
    if sys.platform == "linux" and not ctypes.CDLL(None).clock_getcpuclockid(
        process.pid, ctypes.byref(clock)
    ):
        return time.clock_gettime(clock.value)
    return sum(process.cpu_times()[:2])


def thread_cpu_s(module: str) -> list[float]:
    """For each thread of this process whose outermost frame is in that module."""
    found = []
    for thread, frame in sys._current_frames().items():
        while frame.f_back is not None:
            frame = frame.f_back
        if frame.f_globals.get("__name__") == module:
            found.append(time.clock_gettime(time.pthread_getcpuclockid(thread)))
    return found
