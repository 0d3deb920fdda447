"""What the samplers read."""

from underrun.records import Record


class GpuProcess(Record, frozen=True):
    pid: int
    """As NVML gives it: normally the host's."""
    memory_used_bytes: int | None = None
    mig_uuid: str | None = None


class MigInstance(Record, frozen=True):
    uuid: str
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None


class GpuSample(Record, frozen=True):
    index: int
    uuid: str
    """With its `GPU-` prefix."""
    error: str | None = None
    """Why the device does not answer, with the remedy. Readings are then absent."""
    name: str | None = None
    minor_number: int | None = None
    utilization_ratio: float | None = None
    """The mean since the previous sample."""
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_watts: float | None = None
    temperature_celsius: float | None = None
    slowed_by: tuple[str, ...] | None = None
    """Active clock event reasons that hold the clocks down: thermal, power or hardware."""
    processes: tuple[GpuProcess, ...] | None = None
    mig_instances: tuple[MigInstance, ...] = ()


class HostSample(Record, frozen=True):
    cpus: int | None = None
    cpu_utilization_ratio: float | None = None
    memory_total_bytes: int | None = None
    memory_available_bytes: int | None = None


class ProcessUsage(Record, frozen=True):
    """A registered process with its DataLoader workers. Counters never fall when a worker exits."""

    cpu_seconds: float | None = None
    """Of the process and its workers."""
    resident_bytes: int | None = None
    """Of the process and its workers."""
    read_bytes: int | None = None
    written_bytes: int | None = None
    stopped: bool | None = None
    """Held by a signal, a debugger or a frozen cgroup."""
    workers: int | None = None
    worker_cpu_seconds: float | None = None
    worker_runqueue_seconds: float | None = None
    """Time that workers were ready to run and had no CPU."""
    worker_io_wait_seconds: float | None = None
    """Time that workers were blocked on I/O."""
    cpu_limit: float | None = None
    """Cores it may use: the lesser of its affinity and its cgroup's quota."""
    throttled_seconds: float | None = None
    """Of its cgroup."""
    memory_headroom_bytes: int | None = None
    """What it can still take before its cgroup's limit or the host's memory runs out."""


class SourceState(Record, frozen=True):
    error: str | None = None
    """Why the source is down, with the remedy. `None` while it is up."""
    last_success_at: float | None = None
    """Seconds since the epoch."""
    failures: int = 0
