"""Keeps other work on the machine from slowing a job, which would be a fault of its own."""

import contextlib
import os
from pathlib import Path

import psutil


def pinned(scenario):
    """The start of a command that keeps a job of one rank, with its workers, on one core."""
    return ["taskset", "-c", str(max(os.sched_getaffinity(0)))] if scenario.ranks == 1 else []


def pass_on_niceness():
    """Linux may share the CPU between sessions first, so those that we start get our `nice`."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            group = Path(f"/proc/{child.pid}/autogroup")
            leads = os.getsid(child.pid) == child.pid
            if leads and group.read_text().split()[-1] != str(os.nice(0)):
                group.write_text(str(os.nice(0)))
