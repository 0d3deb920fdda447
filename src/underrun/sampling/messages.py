"""What the supervisor and its child say to each other, one line of JSON at a time."""

from underrun.records import Record
from underrun.records.samples import GpuSample


class SampleRequest(Record, frozen=True):
    """Asks for a sample of every GPU."""

    interval_s: float
    timeout_s: float


class SampleReply(Record, frozen=True):
    """A sample of every GPU, or why there is none."""

    error: str | None = None
    """Why NVML is of no use, with the remedy. The child then exits."""
    driver_version: str | None = None
    gpus: tuple[GpuSample | None, ...] = ()
    """By index; `None` for a GPU that is late but still within the timeout.

    The counters that we keep ourselves hold only the increase since the GPU's previous sample.
    """
    needs_restart: bool = False
    """Whether a GPU has a fault that a fresh NVML client might be rid of."""
