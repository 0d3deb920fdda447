"""A SQLite cache of the capture directories. Losing it loses nothing."""

import contextlib
import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from underrun.records.captures import Capture
from underrun.store.retention import DiskUse

log = logging.getLogger(__name__)

_SCHEMA = """
CREATE TABLE captures (id TEXT PRIMARY KEY, owner, created_at, recording, size_bytes, job, record);
CREATE INDEX by_age ON captures (created_at, id);
"""
_PUT = "REPLACE INTO captures VALUES (?, ?, ?, ?, ?, ?, ?)"
_FAILURES = (sqlite3.Error, OSError, ValueError, TypeError)


class Index:
    """Answers queries from what `scan` gives: each capture, with its size in bytes.

    It is built at each start and after any failure: on the disk if that works, else in memory.
    The file is open only during a query. A child process closes the daemon's files as it starts,
    and on a hung file system that would block the child and the daemon with it.
    """

    def __init__(self, path: Path, scan: Callable[[], Iterable[tuple[Capture, int]]]) -> None:
        self._path, self._scan = path, scan
        self._in_memory: sqlite3.Connection | None = None
        self._build()

    def put(self, capture: Capture, size_bytes: int) -> None:
        self._run(_PUT, _row(capture, size_bytes))

    def delete(self, capture_id: str) -> None:
        self._run("DELETE FROM captures WHERE id = ?", (capture_id,))

    def captures(
        self, owner: str | None, limit: int | None, part: str = "", job_id: str | None = None
    ) -> list[Capture]:
        """Newest first, those whose id begins or ends with `part`."""
        return self._run(
            """SELECT record FROM captures
            WHERE (:owner IS NULL OR owner = :owner) AND (:job IS NULL OR job = :job)
            AND (substr(id, 1, length(:part)) = :part OR substr(id, -length(:part)) = :part)
            ORDER BY created_at DESC, id DESC LIMIT :limit""",
            {"owner": owner, "part": part, "job": job_id, "limit": -1 if limit is None else limit},
            msgspec.json.Decoder(Capture).decode,
        )

    def disk_use(self) -> list[DiskUse]:
        query = "SELECT id, owner, created_at, recording, size_bytes FROM captures"
        return self._run(query, (), DiskUse)

    def return_to_disk(self) -> None:
        """Call when the disk has taken a write."""
        if self._in_memory:
            self._build()

    def close(self) -> None:
        if self._in_memory:
            self._in_memory.close()
            self._in_memory = None

    def _run(self, query: str, values: Any, convert: Callable[..., Any] = str) -> list[Any]:
        def attempt() -> list[Any]:
            with self._connection() as db, db:
                return [convert(*row) for row in db.execute(query, values)]

        try:
            return attempt()
        except _FAILURES as error:
            log.warning("Rebuilding %s: %s", self._path, error)
            self._build()
        try:
            return attempt()
        except sqlite3.OperationalError:  # There was room for the index, and for no more.
            self._build(on_disk=False)
            return attempt()

    def _build(self, on_disk: bool = True) -> None:
        self.close()
        if on_disk:
            with contextlib.suppress(*_FAILURES):
                self._path.unlink(missing_ok=True)
                self._path.touch(mode=0o600)
                return self._fill()
        self._in_memory = sqlite3.connect(":memory:")
        return self._fill()

    def _fill(self) -> None:
        with self._connection() as db, db:
            db.executescript(_SCHEMA)
            db.executemany(_PUT, (_row(*entry) for entry in self._scan()))

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        if self._in_memory:
            yield self._in_memory
            return
        with contextlib.closing(sqlite3.connect(self._path, timeout=1)) as db:
            db.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")
            yield db


def _row(capture: Capture, size_bytes: int) -> tuple[object, ...]:
    use = (capture.job.owner, capture.created_at, capture.state == "recording", size_bytes)
    return (capture.id, *use, capture.job.id, msgspec.json.encode(capture))
