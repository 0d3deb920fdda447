"""Who has used each GPU lately, and what a job's owner may be told of the others."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from underrun.jobs import proc
from underrun.monitor.process import AgentProcess
from underrun.procfs import PROC
from underrun.records.jobs import Job
from underrun.records.neighbours import Neighbour, NeighbourPoint
from underrun.records.samples import GpuSample
from underrun.text import printable

log = logging.getLogger(__name__)


class _Stay:
    """One process on one GPU or MIG instance, for as long as NVML lists it there."""

    def __init__(self, gpu: str, device: str, pid: int, max_points: int) -> None:
        self.gpu, self.device, self.pid = gpu, device, pid
        self.points: deque[NeighbourPoint] = deque(maxlen=max_points)
        self.memory_used_bytes: int | None = None
        self.job: Job | None = None
        found = proc.process(PROC, pid)
        self.name = printable(found.stat.name) if found else None
        """`None` if /proc hides it, and then its job is never known."""
        self.ancestors = {p.stat.pid for p in proc.ancestors(PROC, found)} if found else set()

    def is_part_of(self, process: AgentProcess) -> bool:
        same_job = self.job is not None and self.job.id == process.job.id
        return same_job or process.pid in (self.pid, *self.ancestors)


class Neighbours:
    """Remembers the processes on each GPU for as long as the GPU's history reaches back."""

    def __init__(self, max_points: int) -> None:
        self._max_points = max_points
        self._present: dict[tuple[str, int], _Stay] = {}
        self._departed: list[_Stay] = []

    def observe(self, at: float, gpus: Iterable[GpuSample], forget_before: float) -> None:
        before, self._present = self._present, {}
        for gpu in gpus:
            for listed in gpu.processes or ():
                key = listed.mig_uuid or gpu.uuid, listed.pid
                stay = before.pop(key, None) or _Stay(gpu.uuid, *key, self._max_points)
                stay.points.append(NeighbourPoint(at, listed.utilization_ratio))
                stay.memory_used_bytes = listed.memory_used_bytes
                self._present[key] = stay
        departed = (*self._departed, *before.values())
        self._departed = [stay for stay in departed if stay.points[-1].at >= forget_before]

    def identify(self, jobs: Mapping[int, Job]) -> None:
        """`jobs` is by pid."""
        for stay in self._present.values():
            stay.job = jobs.get(stay.pid, stay.job)

    def is_alone(self, processes: Sequence[AgentProcess]) -> bool:
        """Whether all that is on their GPUs now is known to be their job's."""
        devices = {uuid for process in processes for uuid in process.gpus}
        stays = (stay for stay in self._present.values() if stay.device in devices)
        return all(any(map(stay.is_part_of, processes)) for stay in stays)

    def of(self, processes: Sequence[AgentProcess]) -> tuple[Neighbour, ...]:
        """For a capture, which the job's owner can read whoever asked for it."""
        found = []
        for stay in _others([*self._departed, *self._present.values()], processes):
            neighbour, job = (
                Neighbour(stay.gpu, tuple(stay.points), stay.memory_used_bytes),
                stay.job,
            )
            if job and all(process.peer.may_see(job) for process in processes):
                neighbour = replace(
                    neighbour, pid=stay.pid, name=stay.name, job_id=job.id, user=job.user
                )
            elif self._present.get((stay.device, stay.pid)) is stay:
                whose = f" of job {job.id}" if job else ""
                text = f"Job {processes[0].job.id} shares {stay.device} with process {stay.pid}"
                log.info("%s", printable(f"{text}{whose}, which its capture does not name"))
            found.append(neighbour)
        return tuple(found)


def _others(stays: Sequence[_Stay], processes: Sequence[AgentProcess]) -> Iterator[_Stay]:
    # Where NVML numbers processes in another namespace, the job itself would pass for a stranger.
    own = {(uuid, process.pid) for process in processes for uuid in process.gpus}
    devices = {stay.device for stay in stays if (stay.device, stay.pid) in own}
    for stay in stays:
        being_looked_up = stay.name is not None and stay.job is None
        if stay.device in devices and not (being_looked_up or any(map(stay.is_part_of, processes))):
            yield stay
