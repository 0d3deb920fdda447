"""Reads a capture's recordings. A job wrote them, so nothing in them is taken on trust."""

from itertools import pairwise
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from underrun import stored
from underrun.analysis.intervals import Floats
from underrun.errors import UnderrunError
from underrun.frames import is_library
from underrun.protocol import STEP_COLUMNS
from underrun.records.recording import (
    Frame,
    GilSample,
    Loader,
    Recording,
    StackSample,
    WorkerSample,
)
from underrun.text import printable

MAX_BYTES = 32 * 2**20
"""Uncompressed. A full recorder with the deepest stacks takes a third of this."""
MAX_SAMPLES = 16_384
MAX_THREADS = 256
MAX_DEPTH = 256
MAX_NAME = 300
_INLINE = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")
_MAX_NUMBER = 1e12
"""Beyond any clock or count, and small enough that no sum of them overflows."""


def read_recording(path: Path) -> Recording:
    """Its indices are in range, its numbers plausible, and its names short and printable."""
    recording: Recording = stored.decode(path.name, path, Recording, MAX_BYTES)
    if flaw := _flaw(recording):
        raise UnderrunError(printable(f"{path.name} is damaged: {flaw}"))
    return replace(
        recording,
        frames=tuple(
            Frame(_name(f.file), f.line, _name(f.function), is_library(f.file))
            for f in recording.frames
        ),
        stacks=tuple(_calls(stack[:MAX_DEPTH], recording.frames) for stack in recording.stacks),
        threads=tuple(replace(t, name=_name(t.name)) for t in recording.threads[:MAX_THREADS]),
        samples=recording.samples[-MAX_SAMPLES:],
        loaders=tuple(map(_loader, recording.loaders)),
        worker_samples=recording.worker_samples[-MAX_SAMPLES:],
        gil_samples=tuple(
            replace(s, thread=_name(s.thread)) for s in recording.gil_samples[-MAX_SAMPLES:]
        ),
    )


def rows(recording: Recording) -> dict[str, Floats]:
    """The steps' columns, by name."""
    table = np.frombuffer(recording.steps, "<f8").reshape(-1, len(recording.step_columns))
    return dict(zip(recording.step_columns, table.T, strict=True))


def _flaw(recording: Recording) -> str | None:
    r = recording
    stacks = [thread.stack for thread in r.threads] + [loader.stack for loader in r.loaders]
    samples: list[StackSample | WorkerSample | GilSample]
    samples = [*r.samples, *r.worker_samples, *r.gil_samples]
    containers = [loader.rows for loader in r.loaders if loader.rows]
    stacks += [sample.stack for sample in samples] + [one.stack for one in containers]
    if not all(0 <= index < len(r.stacks) for index in (*stacks, *r.sites.values())):
        return "it refers to a stack that it does not hold"
    if not all(0 <= index < len(r.frames) for stack in r.stacks for index in stack):
        return "it refers to a frame that it does not hold"
    numbers = [r.taken_at, r.now_s, r.step_count, r.step_age_s, r.stalled_s, r.rank, r.world_size]
    numbers += [number for sample in samples for number in (sample.at_s, sample.weight_s)]
    numbers += [number for sample in r.gil_samples for number in (sample.busy_s, sample.waited_s)]
    numbers += [one.count for one in containers]
    numbers += [number for one in r.loaders for number in (one.workers, one.batch_size)]
    numbers += [frame.line for frame in r.frames]
    if not all(abs(number or 0) < _MAX_NUMBER for number in numbers):
        return "a number in it is out of range"
    if not {"ended_at", "duration"} <= set(r.step_columns):
        return "its steps have no times"
    if len(r.steps) % (8 * len(r.step_columns)):
        return "its steps are not whole rows"
    known = [values for name, values in rows(r).items() if name in STEP_COLUMNS]
    if not all((np.abs(values) < _MAX_NUMBER).all() for values in known):
        return "a step's time is not a plausible number"
    if (np.diff(rows(r)["ended_at"]) < 0).any():
        return "its steps are out of order"
    return None


def _calls(stack: tuple[int, ...], frames: tuple[Frame, ...]) -> tuple[int, ...]:
    """A comprehension on its function's own line is no call. That function names the line."""

    def is_inline(inner: Frame, outer: Frame) -> bool:
        return inner.function in _INLINE and (inner.file, inner.line) == (outer.file, outer.line)

    return (*(a for a, b in pairwise(stack) if not is_inline(frames[a], frames[b])), *stack[-1:])


def _loader(loader: Loader) -> Loader:
    named = loader.rows and replace(loader.rows, name=_name(loader.rows.name))
    return replace(loader, dataset=_name(loader.dataset), rows=named)


def _name(text: str) -> str:
    """The end of a path says most."""
    return printable(text if len(text) <= MAX_NAME else "…" + text[1 - MAX_NAME :])
