"""What a registered process and its DataLoader workers use.

psutil is not used: it finds children by scanning all of /proc. Nor is any file read that takes
the process's memory lock (cmdline, environ, smaps), which a stuck process may hold for ever.
"""

import os
from collections import Counter
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from underrun.procfs import PROC, ProcessStat, parse_stat, read, read_number, read_table
from underrun.records.samples import ProcessUsage
from underrun.sampling.cgroups import Cgroups

_FULL_SCAN_EVERY = 5
"""Samples between readings of limits, and searches for workers that other threads forked."""
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class _Task(NamedTuple):
    """One reading of one process."""

    stat: ProcessStat
    runqueue_ns: int | None
    private_pages: int
    shared_pages: int
    io: dict[str, int]
    """Includes the children that the process has waited for."""


class ProcessSampler:
    """Samples one process and its descendants. `start_ticks` tells it from a later one."""

    def __init__(self, pid: int, proc: Path = PROC, start_ticks: int | None = None) -> None:
        self._pid, self._proc, self._start_ticks = pid, proc, start_ticks
        self._tasks: dict[int, _Task] = {}
        self._cgroups = Cgroups(read(f"{proc}/{pid}/cgroup"), read(f"{proc}/self/mountinfo"))
        self._counts_io_wait = read_number(f"{proc}/sys/kernel/task_delayacct") != 0
        self._kernel_lists_children = os.path.exists(f"{proc}/{pid}/task/{pid}/children")
        self._samples = 0
        self._last_sums: Counter[str] = Counter()
        self._totals: Counter[str] = Counter()
        self._runqueue_ns = self._io_wait_ticks = 0
        self._cpu_limit: float | None = None
        self._headroom_bytes: int | None = None
        self._worker_cores: int | None = None

    def sample(
        self, registered: Container[int] = (), copied_bytes: int | None = None
    ) -> ProcessUsage | None:
        """`None` once the process is gone. A descendant in `registered` is a rank, not a worker.

        `copied_bytes` is what the agent says of its workers. No file that is read here shows it.
        """
        full_scan = self._samples % _FULL_SCAN_EVERY == 0
        self._samples += 1
        tasks = self._read_family(self._find_family(full_scan, registered))
        main = tasks.get(self._pid)
        if not main or main.stat.state == "Z":
            return None
        if full_scan:
            self._read_limits()
        workers = {pid: task for pid, task in tasks.items() if pid != self._pid}
        if full_scan or workers.keys() != self._tasks.keys() - {self._pid}:
            self._worker_cores = _allowed_cores(workers)
        self._count_waits(workers)
        self._tasks = tasks
        family = tasks.values()
        family_ticks = sum(task.stat.own_ticks + task.stat.reaped_ticks for task in family)
        worker_ticks = self._monotonic("cpu", family_ticks - main.stat.own_ticks)
        private_pages = sum(task.private_pages for task in family)
        usage = ProcessUsage(
            cpu_seconds=(main.stat.own_ticks + worker_ticks) / _TICKS_PER_S,
            resident_bytes=(private_pages + max(t.shared_pages for t in family)) * _PAGE_BYTES,
            private_bytes=private_pages * _PAGE_BYTES + (copied_bytes or 0),
            read_bytes=self._io("read_bytes"),
            written_bytes=self._io("write_bytes"),
            stopped=main.stat.state in "Tt" or self._cgroups.frozen(),
            runqueue_seconds=None if main.runqueue_ns is None else main.runqueue_ns / 1e9,
            cpu_limit=self._cpu_limit,
            throttled_seconds=self._cgroups.throttled_seconds(),
            memory_headroom_bytes=self._headroom_bytes,
            worker_cores=self._worker_cores,
            worker_copied_bytes=copied_bytes,
        )
        if not self._kernel_lists_children:
            return usage
        io_wait_s = self._io_wait_ticks / _TICKS_PER_S
        return replace(
            usage,
            workers=sum(task.stat.state != "Z" for task in workers.values()),
            worker_cpu_seconds=worker_ticks / _TICKS_PER_S,
            worker_runqueue_seconds=None if main.runqueue_ns is None else self._runqueue_ns / 1e9,
            worker_io_wait_seconds=io_wait_s if self._counts_io_wait else None,
        )

    def _find_family(self, full_scan: bool, registered: Container[int]) -> list[int]:
        """The process and its descendants, each after its parent."""
        family = [self._pid]
        if full_scan:
            for parent in family:
                with suppress(OSError):
                    for thread in os.listdir(f"{self._proc}/{parent}/task"):
                        family += [p for p in self._children(parent, thread) if p not in registered]
        else:
            known = (*self._tasks, *self._children(self._pid, str(self._pid)))
            family += [pid for pid in known if pid not in registered]
        return list(dict.fromkeys(family))

    def _children(self, pid: int, thread: str) -> list[int]:
        return [int(child) for child in read(f"{self._proc}/{pid}/task/{thread}/children").split()]

    def _read_family(self, pids: list[int]) -> dict[int, _Task]:
        """Reads again if one has gone, since its time may only just have passed to its parent."""
        while len(tasks := {p: task for p in pids if (task := self._read_task(p))}) < len(pids):
            pids = list(tasks)
        return tasks

    def _read_task(self, pid: int) -> _Task | None:
        """`None` if it is gone, or its pid now belongs to another process."""
        directory, before = f"{self._proc}/{pid}", self._tasks.get(pid)
        stat, pages = parse_stat(read(f"{directory}/stat")), read(f"{directory}/statm").split()
        if not stat or not pages or (before and before.stat.start_ticks != stat.start_ticks):
            return None
        if pid == self._pid and self._start_ticks not in (None, stat.start_ticks):
            return None
        schedule = read(f"{directory}/schedstat").split()
        return _Task(
            stat=stat,
            runqueue_ns=int(schedule[1]) if schedule else None,
            private_pages=int(pages[1]) - int(pages[2]),
            shared_pages=int(pages[2]),
            # Only root may read a zombie's.
            io=read_table(f"{directory}/io") or (before.io if before else {}),
        )

    def _count_waits(self, workers: dict[int, _Task]) -> None:
        for pid, task in workers.items():
            old = self._tasks.get(pid)
            old_ns, old_ticks = (old.runqueue_ns or 0, old.stat.io_wait_ticks) if old else (0, 0)
            self._runqueue_ns += max(0, (task.runqueue_ns or 0) - old_ns)
            self._io_wait_ticks += max(0, task.stat.io_wait_ticks - old_ticks)

    def _io(self, name: str) -> int | None:
        if name not in self._tasks[self._pid].io:
            return None
        return self._monotonic(name, sum(task.io.get(name, 0) for task in self._tasks.values()))

    def _monotonic(self, name: str, family_sum: int) -> int:
        """Adds up the sum's increases. It falls when a worker exits and is not waited for."""
        self._totals[name] += max(0, family_sum - self._last_sums[name])
        self._last_sums[name] = family_sum
        return self._totals[name]

    def _read_limits(self) -> None:
        cores = [self._cgroups.cpu_quota()]
        with suppress(OSError):
            cores.append(len(os.sched_getaffinity(self._pid)))
        self._cpu_limit = min(filter(None, cores), default=None)
        available_kib = read_table(f"{self._proc}/meminfo").get("MemAvailable")
        headrooms = (self._cgroups.memory_headroom_bytes(), available_kib and available_kib * 1024)
        self._headroom_bytes = min((room for room in headrooms if room is not None), default=None)


def _allowed_cores(pids: Iterable[int]) -> int | None:
    cores: set[int] = set()
    for pid in pids:
        with suppress(OSError):
            cores |= os.sched_getaffinity(pid)
    return len(cores) or None
