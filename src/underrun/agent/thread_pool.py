"""Watches torch's inter-op thread pool, which runs the tasks of TorchScript's `fork`.

A task inherits the profiler, and one that is inside an operator at a stop writes to freed memory.
No Python code runs as a task begins, so the pool is found by the names of its threads.
"""

from __future__ import annotations

from contextlib import suppress
from os import listdir
from pathlib import Path
from time import perf_counter, sleep

_NAMES = (b"Name:\tpt_thread_pool", b"Name:\tPTThreadPool")
_MAX_WAIT_S = 60.0


def threads() -> list[bytes]:
    """The kernel's status of each. torch starts them at the first task."""
    found = []
    with suppress(FileNotFoundError):
        for thread in listdir("/proc/self/task"):
            with suppress(ProcessLookupError, FileNotFoundError):
                found.append(Path(f"/proc/self/task/{thread}/status").read_bytes())
    return [status for status in found if status.startswith(_NAMES)]


def wait_until_idle() -> None:
    """For a pool that started during a trace. One look could fall between two operators."""
    deadline, idle_looks = perf_counter() + _MAX_WAIT_S, 0
    while idle_looks < 5 and (now := threads()) and perf_counter() < deadline:
        idle_looks = idle_looks + 1 if all(b"State:\tS" in status for status in now) else 0
        sleep(0.005)
