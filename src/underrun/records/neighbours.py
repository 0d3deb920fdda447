"""The other processes on a job's GPUs."""

from underrun.records import Record


class NeighbourPoint(Record, frozen=True, omit_defaults=True):
    at: float
    """That of a point in its GPU's history."""
    utilization_ratio: float | None = None
    """The share of the time in which its own kernels ran."""


class Neighbour(Record, frozen=True, omit_defaults=True):
    """A process of another job. Who it is stays absent unless the job's owner may know."""

    gpu: str
    """The UUID of the whole GPU, even under MIG."""
    points: tuple[NeighbourPoint, ...] = ()
    """One for each sample in which NVML listed it."""
    memory_used_bytes: int | None = None
    pid: int | None = None
    name: str | None = None
    """The kernel's short name for its program. Arguments may hold secrets."""
    job_id: str | None = None
    user: str | None = None
