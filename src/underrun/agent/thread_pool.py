"""Watches torch's inter-op thread pool, which runs the tasks of TorchScript's `fork`.

A task inherits the profiler, and one that is inside an operator at a stop writes to freed memory.
No Python code runs as a task begins, so the pool is found by the names of its threads.
"""

from __future__ import annotations

from contextlib import suppress
from io import FileIO
from os import listdir
from time import perf_counter, sleep

_NAMES = (b"(pt_thread_pool", b"(PTThreadPool")
_MAX_WAIT_S = 60.0


def states() -> list[bytes]:
    """The kernel's letter for each of its threads. torch starts them at the first task."""
    found = []
    with suppress(FileNotFoundError):
        for thread in listdir("/proc/self/task"):
            with suppress(FileNotFoundError, ProcessLookupError):
                with FileIO(f"/proc/self/task/{thread}/stat") as file:
                    name, _, rest = file.read().rpartition(b") ")
                found += [rest[:1]] if name.endswith(_NAMES) else []
    return found


def wait_until_idle() -> None:
    """For a pool that started during a trace. One look could fall between two operators."""
    deadline, idle_looks = perf_counter() + _MAX_WAIT_S, 0
    while idle_looks < 5 and (now := states()) and perf_counter() < deadline:
        idle_looks = idle_looks + 1 if set(now) == {b"S"} else 0
        sleep(0.005)
