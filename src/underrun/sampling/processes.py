"""What a registered process and its DataLoader workers use.

psutil is not used: it finds children by scanning all of /proc. Nor is any file read that takes
the process's memory lock (cmdline, environ, smaps), which a stuck process may hold for ever.
"""

import os
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from underrun.records.samples import ProcessUsage
from underrun.sampling.cgroups import Cgroups
from underrun.sampling.procfs import read, read_number, read_table

_SURVEY_EVERY = 5
"""Samples between looks at limits, and for workers that the main thread did not fork."""
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_NO_WORKERS_SEEN = dict.fromkeys(
    ("workers", "worker_cpu_seconds", "worker_runqueue_seconds", "worker_io_wait_seconds")
)
"""For a kernel that does not list children."""


class _Task(NamedTuple):
    state: str
    start_ticks: int
    own_ticks: int
    reaped_ticks: int
    io_wait_ticks: int
    runqueue_ns: int | None
    private_pages: int
    shared_pages: int
    io: dict[str, int]
    """Like `reaped_ticks`, it takes in the children that the process has waited for."""


class ProcessSampler:
    def __init__(
        self,
        pid: int,
        proc: Path = Path("/proc"),
        start_ticks: int | None = None,
    ) -> None:
        """`start_ticks` tells the process from a later one with its pid."""
        self._pid, self._proc, self._start_ticks = pid, str(proc), start_ticks
        self._tasks: dict[int, _Task] = {}
        self._cgroups = Cgroups(read(f"{proc}/{pid}/cgroup"), read(f"{proc}/self/mountinfo"))
        self._counts_io_wait = read_number(f"{proc}/sys/kernel/task_delayacct") != 0
        self._sees_workers = os.path.exists(f"{proc}/{pid}/task/{pid}/children")
        self._samples = 0
        self._sums: dict[str, int] = {}
        self._totals: dict[str, int] = {}
        self._runqueue_ns = self._io_wait_ticks = 0
        self._cpu_limit: float | None = None
        self._headroom_bytes: int | None = None

    def sample(self, registered: Container[int] = ()) -> ProcessUsage | None:
        """`None` once the process is gone. A descendant in `registered` is a rank, not a worker."""
        survey = self._samples % _SURVEY_EVERY == 0
        self._samples += 1
        tasks = self._read_family(self._find_family(survey, registered))
        main = tasks.get(self._pid)
        if main is None or main.state == "Z" or self._start_ticks not in (None, main.start_ticks):
            return None
        if survey:
            self._read_limits()
        workers = {pid: task for pid, task in tasks.items() if pid != self._pid}
        self._count_waits(workers)
        self._tasks = tasks
        everyone = tasks.values()
        worker_ticks = self._rising(
            "cpu", sum(task.own_ticks + task.reaped_ticks for task in everyone) - main.own_ticks
        )
        private_pages = sum(task.private_pages for task in everyone)
        usage = ProcessUsage(
            cpu_seconds=(main.own_ticks + worker_ticks) / _TICKS_PER_S,
            resident_bytes=(private_pages + max(t.shared_pages for t in everyone)) * _PAGE_BYTES,
            private_bytes=private_pages * _PAGE_BYTES,
            read_bytes=self._io("read_bytes"),
            written_bytes=self._io("write_bytes"),
            stopped=main.state in "Tt" or self._cgroups.frozen(),
            workers=sum(task.state != "Z" for task in workers.values()),
            runqueue_seconds=None if main.runqueue_ns is None else main.runqueue_ns / 1e9,
            worker_cpu_seconds=worker_ticks / _TICKS_PER_S,
            worker_runqueue_seconds=None if main.runqueue_ns is None else self._runqueue_ns / 1e9,
            worker_io_wait_seconds=(
                self._io_wait_ticks / _TICKS_PER_S if self._counts_io_wait else None
            ),
            cpu_limit=self._cpu_limit,
            throttled_seconds=self._cgroups.throttled_seconds(),
            memory_headroom_bytes=self._headroom_bytes,
        )
        return usage if self._sees_workers else replace(usage, **_NO_WORKERS_SEEN)

    def _find_family(self, survey: bool, registered: Container[int]) -> list[int]:
        """The process and its descendants, each after its parent."""
        family = [self._pid]
        if survey:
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
        while True:
            tasks = {pid: task for pid in pids if (task := self._read_task(pid))}
            if len(tasks) == len(pids):
                return tasks
            pids = list(tasks)

    def _read_task(self, pid: int) -> _Task | None:
        directory, before = f"{self._proc}/{pid}", self._tasks.get(pid)
        stat = read(f"{directory}/stat").rpartition(")")[2].split()
        pages = read(f"{directory}/statm").split()
        if not stat or not pages or (before and before.start_ticks != int(stat[19])):
            return None
        schedule = read(f"{directory}/schedstat").split()
        return _Task(
            state=stat[0],
            start_ticks=int(stat[19]),
            own_ticks=int(stat[11]) + int(stat[12]),
            reaped_ticks=int(stat[13]) + int(stat[14]),
            io_wait_ticks=int(stat[39]),
            runqueue_ns=int(schedule[1]) if schedule else None,
            private_pages=int(pages[1]) - int(pages[2]),
            shared_pages=int(pages[2]),
            # Only root may read a zombie's.
            io=read_table(f"{directory}/io") or (before.io if before else {}),
        )

    def _count_waits(self, workers: dict[int, _Task]) -> None:
        for pid, task in workers.items():
            before = self._tasks.get(pid) or task._replace(runqueue_ns=0, io_wait_ticks=0)
            self._runqueue_ns += max(0, (task.runqueue_ns or 0) - (before.runqueue_ns or 0))
            self._io_wait_ticks += max(0, task.io_wait_ticks - before.io_wait_ticks)

    def _io(self, name: str) -> int | None:
        if name not in self._tasks[self._pid].io:
            return None
        return self._rising(name, sum(task.io.get(name, 0) for task in self._tasks.values()))

    def _rising(self, name: str, family_sum: int) -> int:
        """A sum without its falls, which come when a worker leaves and is not waited for."""
        rise = max(0, family_sum - self._sums.get(name, 0))
        self._sums[name] = family_sum
        self._totals[name] = self._totals.get(name, 0) + rise
        return self._totals[name]

    def _read_limits(self) -> None:
        cores = [self._cgroups.cpu_quota()]
        with suppress(OSError):
            cores.append(len(os.sched_getaffinity(self._pid)))
        self._cpu_limit = min(filter(None, cores), default=None)
        available_kib = read_table(f"{self._proc}/meminfo").get("MemAvailable")
        headrooms = (self._cgroups.memory_headroom_bytes(), available_kib and available_kib * 1024)
        self._headroom_bytes = min((room for room in headrooms if room is not None), default=None)
