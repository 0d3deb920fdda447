"""One capture, from the daemon's request to the evidence that goes back."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, field, fields
from time import perf_counter
from typing import Any

from ..protocol import Message


@dataclass
class Request:
    id: str
    steps: int = 1
    """At most. With 0, only stacks and the flight recorder are wanted."""
    events: int = 20_000
    """The budget that the steps are cut to, though never below one."""
    duration_s: float = 10.0
    """No step is begun after this long."""
    start_step: int = 0
    """Steps completed when recording should begin, so that ranks record the same ones."""
    patience_s: float = 10.0
    """How long to wait for any one step, before settling for stacks."""
    stacks: bool = False
    shapes: bool = False
    memory: bool = False
    flops: bool = False

    @classmethod
    def from_message(cls, message: Message) -> Request:
        return cls(**{f.name: message[f.name] for f in fields(cls) if f.name in message})

    def profiler_options(self) -> dict[str, bool]:
        return {
            "with_stack": self.stacks,
            "record_shapes": self.shapes or self.flops,
            "profile_memory": self.memory,
            "with_flops": self.flops,
        }


@dataclass
class Capture:
    """The training thread fills this in. The link's thread sends it once it is `finished`."""

    request: Request
    asked_at: float = field(default_factory=perf_counter)
    finished: bool = False
    notes: list[str] = field(default_factory=list)
    pause_s: float = 0.0
    first_step: int | None = None
    steps: int = 0
    directory: str | None = None
    """Holds the trace as Kineto wrote it."""
    range_names: list[str] = field(default_factory=list)
    memory_snapshot: bytes | None = None

    @property
    def trace_path(self) -> str:
        return f"{self.directory}/trace.json"

    def finish(self, note: str | None = None) -> None:
        if note:
            self.notes.append(note)
        self.finished = True

    def discard_trace(self) -> None:
        directory, self.directory, self.steps, self.first_step = self.directory, None, 0, None
        if directory:
            shutil.rmtree(directory, ignore_errors=True)

    def result(self) -> dict[str, Any]:
        return {
            "type": "captured",
            "id": self.request.id,
            "first_step": self.first_step,
            "steps": self.steps,
            "pause_s": self.pause_s,
            "note": "; ".join(dict.fromkeys(self.notes)) or None,
        }
