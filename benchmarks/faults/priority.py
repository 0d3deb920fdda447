"""Keeps other work on the machine from slowing a job, which would be a fault of its own."""

import contextlib
import os
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil


def on_own_cores(work, runs, lanes):
    """Does `work` for each run: side by side where one core is enough, and then one by one."""
    cores = queue.SimpleQueue()
    for core in sorted(os.sched_getaffinity(0), reverse=True):
        cores.put(core)

    def pin():
        os.sched_setaffinity(0, {cores.get()})  # Of this thread, and so of all that it starts.

    with ThreadPoolExecutor(min(lanes, cores.qsize()), initializer=pin) as pool:
        yield from pool.map(work, [run for run in runs if run.cores == 1])
    yield from map(work, [run for run in runs if run.cores > 1])


def pass_on_niceness():
    """Linux may share the CPU between sessions first, so those that we start get our `nice`."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            group = Path(f"/proc/{child.pid}/autogroup")
            leads = os.getsid(child.pid) == child.pid
            if leads and group.read_text().split()[-1] != str(os.nice(0)):
                group.write_text(str(os.nice(0)))
