"""The registered processes, grouped into jobs."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from underrun.protocol import Message
from underrun.records.causes import Cause
from underrun.records.jobs import Job, Peer
from underrun.records.messages import Captured, Report
from underrun.records.recording import ProcessPoint
from underrun.records.samples import ProcessUsage
from underrun.records.snapshot import Progress
from underrun.records.status import TriggerState
from underrun.sampling.processes import ProcessSampler
from underrun.triggers.policy import Episode
from underrun.triggers.watch import Watch

POINTS = 120
SILENT_AFTER_S = 5.0


@dataclass
class Delivery:
    """What one process owes to a capture."""

    capture_id: str
    result: "asyncio.Future[Captured | str]"
    """A string is why it did not deliver."""
    files: dict[str, str] = field(default_factory=dict)

    def settle(self, result: Captured | str) -> None:
        if not self.result.done():
            self.result.set_result(result)


class Process:
    def __init__(self, peer: Peer, job: Job, torch: str | None, send: Callable[[Message], None]):
        self.peer = peer
        self.job = job
        self.torch = torch
        self.send = send
        self.rendezvous: tuple[str | None, ...] = ()
        """Tells apart the process groups of one job."""
        self.report = Report(Progress())
        self.reported_at = 0.0
        self.silent_s = 0.0
        """Counted by the daemon's cycles, so that a daemon that was stopped blames nobody."""
        self.uploading = False
        """Its reports wait behind a file, so a slow disk must not pass for its silence."""
        self.gpus: tuple[str, ...] = ()
        self.watch = Watch()
        self.sampler = ProcessSampler(peer.pid, start_ticks=peer.start_ticks)
        self.usage: ProcessUsage | None = None
        self.points: deque[ProcessPoint] = deque(maxlen=POINTS)
        self.sampled_at = float("-inf")
        self.busy_then: tuple[float, float] | None = None
        """Its GPUs' busy and observed seconds at its last report."""
        self.company: frozenset[tuple[str, str]] = frozenset()
        """Who held its GPUs then."""
        self.samples_per_second: float | None = None
        self.delivery: Delivery | None = None
        self.gone = False

    @property
    def pid(self) -> int:
        return self.peer.pid

    @property
    def progress(self) -> Progress:
        return self.report.progress

    @property
    def usual_step_s(self) -> float | None:
        return self.progress.recent_step_s

    @property
    def silent(self) -> bool:
        return self.silent_s > SILENT_AFTER_S

    def current_progress(self) -> Progress:
        """The last report, aged by the time since, if the agent has fallen silent."""
        progress = self.progress
        if not self.silent or progress.stalled_s is None or progress.step_age_s is None:
            return progress
        return replace(
            progress,
            stalled_s=progress.stalled_s + self.silent_s,
            step_age_s=progress.step_age_s + self.silent_s,
        )

    def why_gone(self) -> str:
        return f"process {self.pid} exited, or lost its connection, before it had delivered"

    def why_silent(self) -> str:
        if self.usage and self.usage.stopped:
            return f"process {self.pid} is stopped, by a signal, a debugger or a frozen cgroup"
        return f"process {self.pid} holds the GIL in native code, so its agent cannot run"

    def file_name(self, kind: str) -> str:
        ending = {"trace": "pt.trace.json.gz", "memory": "memory.pickle"}.get(
            kind, f"{kind}.json.gz"
        )
        rank = "" if self.report.rank is None else f"rank{self.report.rank}-"
        return f"{rank}pid{self.pid}.{ending}"


@dataclass
class LocalJob:
    """The part of a job that runs on this node."""

    processes: list[Process] = field(default_factory=list)
    episodes: dict[str, Episode] = field(default_factory=dict)
    """By cooldown group."""
    triggers: list[TriggerState] = field(default_factory=list)
    capturing: str | None = None
    cause: Cause | None = None
    """Why its GPUs idle. `Causes` keeps it."""

    @property
    def job(self) -> Job:
        return job_of(self.processes)

    def by_rank(self) -> Iterator[tuple[int, Process]]:
        """Each with its rank or, where that is missing or taken, the lowest free number."""
        ranked = {p.report.rank: p for p in reversed(self.processes) if p.report.rank is not None}
        free = (number for number in count() if number not in ranked)
        for process in self.processes:
            rank = process.report.rank
            yield (rank if rank is not None and ranked[rank] is process else next(free)), process


def job_of(processes: list[Process]) -> Job:
    """Several pods of one workload have no owner in common, so only administrators see them all."""
    job = processes[0].job
    if all(process.job.owner == job.owner for process in processes):
        return job
    return replace(job, owner=f"job:{job.id}", pod=None)


class Registry:
    def __init__(self) -> None:
        self.jobs: dict[str, LocalJob] = {}
        self.processes: dict[int, Process] = {}

    def add(self, process: Process) -> None:
        self.processes[process.pid] = process
        self.jobs.setdefault(process.job.id, LocalJob()).processes.append(process)

    def remove(self, process: Process) -> None:
        if not process.gone:
            process.gone = True
            self._take_out(process)
        if process.delivery:
            process.delivery.settle(process.why_gone())

    def move(self, process: Process, job: Job) -> None:
        """For a pod whose workload has only now become known."""
        if not process.gone and process.delivery is None:
            self._take_out(process)
            process.job = job
            self.add(process)

    def _take_out(self, process: Process) -> None:
        del self.processes[process.pid]
        local = self.jobs[process.job.id]
        local.processes.remove(process)
        if not local.processes:
            del self.jobs[process.job.id]
