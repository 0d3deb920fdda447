"""The trace as a file: saved by the training thread, and read back by the agent's to be sent."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import islice
from os import fstat, mkdir, read, rmdir, unlink, urandom

from . import kineto
from .descriptors import Descriptor
from .failures import raised_by_the_job

MAX_TRACE_BYTES = 256 * 1024 * 1024
PIECE_BYTES = 256 * 1024
PIECE_EVENTS = 1000
_EVENTS_BEGIN = re.compile(rb'"traceEvents":\s*\[')
_BASE_TIME = re.compile(rb'"baseTimeNanoseconds":\s*(\d+)')


class TraceFile:
    """It has no name once it is saved, so a job that is killed leaves nothing behind."""

    def __init__(self, session: kineto.Session) -> None:
        self._range_names, self._python_calls = session.names, session.python_calls
        self._descriptor: Descriptor | None = None
        # `tempfile` would fix the job's temporary directory for good, which it may yet set.
        parent = os.environ.get("TMPDIR", "")
        parent = os.path.abspath(parent) if os.access(parent, os.W_OK) else "/tmp"
        self._directory = f"{parent}/underrun-{urandom(8).hex()}"
        self._path = f"{self._directory}/trace.json"

    def save(self, session: kineto.Session) -> str | None:
        """Returns what went wrong. Saving holds the GIL, so another thread would hide nothing."""
        try:
            mkdir(self._directory, 0o700)
            session.save(self._path)  # It raises nothing when it fails.
            self._descriptor = Descriptor.of_file(self._path)
            size = fstat(self._descriptor.number()).st_size
        except OSError as error:
            if raised_by_the_job(error):
                raise
            return f"it could not be saved in the job's TMPDIR: {error}"
        self._remove()
        return f"it is over {MAX_TRACE_BYTES >> 20} MiB" if size > MAX_TRACE_BYTES else None

    def read(self) -> Iterator[bytes]:
        """In small pieces, so that the GIL is never held for long."""
        calls = self._python_calls
        for piece in self._pieces():
            if calls and (begin := _EVENTS_BEGIN.search(piece)):
                base = _BASE_TIME.search(piece)
                events, calls = calls.events(int(base[1]) if base else 0), None
                yield piece[: begin.end()]
                while some := "".join(islice(events, PIECE_EVENTS)):
                    yield some.encode()
                piece = piece[begin.end() :]
            yield kineto.name_ranges(piece, self._range_names)

    def close(self) -> None:
        if self._descriptor:
            self._descriptor.close()

    def discard(self) -> None:
        self.close()
        self._remove()  # NFS keeps an open file under another name.

    def _pieces(self) -> Iterator[bytes]:
        """Each ends at a closing brace, and so not between an event's category and its name."""
        rest = b""
        while self._descriptor and (data := read(self._descriptor.number(), PIECE_BYTES)):
            piece, brace, rest = (rest + data).rpartition(b"}")
            yield piece + brace
        yield rest

    def _remove(self) -> None:
        """`shutil.rmtree` would open descriptors with low numbers."""
        files = [(unlink, self._path), (unlink, f"{self._path}.tmp")]
        for remove, path in (*files, (rmdir, self._directory)):
            try:
                remove(path)
            except OSError as error:
                if raised_by_the_job(error):
                    raise
