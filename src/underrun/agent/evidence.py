"""The trace as a file: what is added to it, saving it, and reading it back to be sent."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from . import kineto
from .guards import Guards
from .patching import raised_by_the_job
from .request import Capture

MAX_TRACE_BYTES = 256 * 1024 * 1024
PIECE_BYTES = 256 * 1024


def metadata(identity: dict[str, Any], on_gpu: bool) -> dict[str, object]:
    found: dict[str, object] = {"distributedInfo": {"rank": 0, **identity}}  # HTA needs a rank.
    if torch.cuda.is_initialized() and not on_gpu:
        found["underrun_host_only"] = True
    return found


def save(capture: Capture, session: kineto.Session, guards: Guards) -> None:
    """Called on the training thread, since saving holds the GIL on any thread."""
    if session.on_gpu:
        guards.note_gpu_trace(capture.first_step or 0)
    if problem := _why_not(capture, session, guards) or _write(capture, session):
        capture.discard_trace()
        capture.notes.append(f"no trace, as {problem}")


def read_trace(capture: Capture) -> Iterator[bytes]:
    """In small pieces that end between events, so that the GIL is never held for long."""
    with open(capture.trace_path, "rb") as trace:
        while piece := trace.read(PIECE_BYTES):
            while (line := trace.readline()) and not line.lstrip().startswith(b"}"):
                piece += line
            yield kineto.name_ranges(piece + line, capture.range_names)


def _why_not(capture: Capture, session: kineto.Session, guards: Guards) -> str | None:
    if session.clock_has_jumped():
        return "the clock was set while it was recorded"
    if guards.events_per_step() is None:
        guards.note_size(session.count_events() / capture.steps)
    return guards.too_large()


def _write(capture: Capture, session: kineto.Session) -> str | None:
    try:
        capture.directory = tempfile.mkdtemp(prefix="underrun-")
        session.save(capture.trace_path)  # It raises nothing when it fails.
        size = os.path.getsize(capture.trace_path)
    except OSError as error:
        if raised_by_the_job(error):
            capture.discard_trace()
            raise
        return f"it could not be saved in the job's TMPDIR: {error}"
    capture.range_names = session.names
    return f"it is over {MAX_TRACE_BYTES >> 20} MiB" if size > MAX_TRACE_BYTES else None
