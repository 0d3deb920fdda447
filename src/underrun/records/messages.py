"""What peers send to the daemon, with the bounds that it holds them to. See `protocol`."""

from typing import Annotated, Literal

from msgspec import Meta

from underrun.protocol import MAX_CAPTURE_S, MAX_CAPTURE_STEPS, MAX_FILE_BYTES
from underrun.records import Record
from underrun.records.snapshot import Progress

Name = Annotated[str, Meta(max_length=256)]
Sentence = Annotated[str, Meta(max_length=4000)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
FileKind = Literal["trace", "recording", "memory"]


class Envelope(Record, frozen=True):
    type: str
    protocol: int = 1


class Hello(Record, frozen=True, tag="hello"):
    claims: dict[Name, Name] = {}
    torch: Name | None = None


class Report(Record, frozen=True, tag="report"):
    progress: Progress
    gpus: Annotated[tuple[Name, ...], Meta(max_length=64)] = ()
    rank: Count | None = None
    world_size: Count | None = None
    problems: tuple[Sentence, ...] = ()


class File(Record, frozen=True, tag="file"):
    """Chunks follow, of `size` bytes in all."""

    id: Name
    kind: FileKind
    size: Annotated[int, Meta(gt=0, le=MAX_FILE_BYTES)]


class Captured(Record, frozen=True, tag="captured"):
    id: Name
    first_step: Count | None = None
    steps: Count = 0
    pause_s: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    note: Sentence | None = None


class CaptureOptions(Record, frozen=True):
    steps: Annotated[int, Meta(ge=1, le=MAX_CAPTURE_STEPS)] | None = None
    duration_s: Annotated[float, Meta(gt=0, le=MAX_CAPTURE_S)] | None = None
    stacks: bool = False
    shapes: bool = False
    memory: bool = False
    flops: bool = False
    start_step: Count | None = None
    """Set by whoever aligns the ranks of several nodes."""


class Target(Record, frozen=True):
    """Processes that match every field that is set."""

    pid: int | None = None
    job: Name | None = None
    gpu: Name | None = None
    """An index or a UUID."""


class GetStatus(Record, frozen=True, tag="status"):
    pass


class TakeCapture(Record, frozen=True, tag="capture"):
    target: Target
    options: CaptureOptions = CaptureOptions()


class ListCaptures(Record, frozen=True, tag="list"):
    limit: Count | None = None


class GetCapture(Record, frozen=True, tag="show"):
    id: Name


class GetFile(Record, frozen=True, tag="read"):
    id: Name
    name: Name


class SetPaused(Record, frozen=True, tag="pause"):
    paused: bool


FromAgent = Report | File | Captured
Command = GetStatus | TakeCapture | ListCaptures | GetCapture | GetFile | SetPaused
"""The answer is chunks, then a message of type `done`, or `refused` with a `reason`."""
