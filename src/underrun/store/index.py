"""A SQLite cache of the capture directories. Losing it loses nothing."""

import contextlib
import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from underrun.records import Record
from underrun.records.captures import Capture
from underrun.store.retention import Holding

log = logging.getLogger(__name__)

_SCHEMA = """
CREATE TABLE IF NOT EXISTS captures (
    id TEXT PRIMARY KEY, owner TEXT, created_at REAL, recording INTEGER, size_bytes INTEGER,
    stamp TEXT, record BLOB
);
CREATE INDEX IF NOT EXISTS by_age ON captures (created_at, id);
"""
_PUT = "REPLACE INTO captures VALUES (?, ?, ?, ?, ?, ?, ?)"
_DELETE = "DELETE FROM captures WHERE id = ?"
_TROUBLE = (sqlite3.Error, OSError, ValueError)


class Entry(Record, frozen=True):
    capture: Capture
    size_bytes: int
    stamp: str
    """The state of its directory when it was read."""


class Index:
    """On any trouble it is built again: on the disk if that works, and else in memory.

    `scan` is given the entries that the index has, and returns those that it should have.

    The file is open only during a query. A child process closes the daemon's files as it starts,
    and on a hung file system that would block the child and the daemon with it.
    """

    def __init__(self, path: Path, scan: Callable[[dict[str, Entry]], list[Entry]]) -> None:
        self._path = path
        self._scan = scan
        self._in_memory: sqlite3.Connection | None = None
        try:
            self._build_on_disk()
        except _TROUBLE as error:
            self._rebuild(error)

    def put(self, entry: Entry) -> None:
        self._run(_PUT, _row(entry))

    def delete(self, capture_id: str) -> None:
        self._run(_DELETE, (capture_id,))

    def captures(
        self, owner: str | None, limit: int | None, part: str = "", job_id: str | None = None
    ) -> list[Capture]:
        """Newest first, those whose id begins or ends with `part`."""
        return self._run(
            """SELECT record FROM captures
            WHERE (:owner IS NULL OR owner = :owner)
            AND (substr(id, 1, length(:part)) = :part OR substr(id, -length(:part)) = :part)
            AND (:job IS NULL OR json_extract(CAST(record AS TEXT), '$.job.id') = :job)
            ORDER BY created_at DESC, id DESC LIMIT :limit""",
            {"owner": owner, "part": part, "job": job_id, "limit": -1 if limit is None else limit},
            _decode,
        )

    def holdings(self) -> list[Holding]:
        query = "SELECT id, owner, created_at, recording, size_bytes FROM captures"
        return self._run(query, (), Holding)

    def size_bytes(self) -> int:
        return sum(self._run("SELECT total(size_bytes) FROM captures", (), int))

    def return_to_disk(self) -> None:
        """Call when the disk has taken a write."""
        if self._in_memory:
            self._rebuild("the disk takes writes again")

    def close(self) -> None:
        if self._in_memory:
            self._in_memory.close()
            self._in_memory = None

    def _run(
        self, query: str, values: Any, convert: Callable[..., Any] = lambda: None
    ) -> list[Any]:
        def attempt() -> list[Any]:
            with self._connection() as db, db:
                return [convert(*row) for row in db.execute(query, values)]

        try:
            return attempt()
        except sqlite3.ProgrammingError:
            raise
        except _TROUBLE as error:
            self._rebuild(error)
        try:
            return attempt()
        except sqlite3.OperationalError:  # There was room for the index, but not for a journal.
            self._build_in_memory()
            return attempt()

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        if self._in_memory:
            yield self._in_memory
            return
        with contextlib.closing(sqlite3.connect(self._path, timeout=1)) as db:
            db.execute("PRAGMA synchronous = OFF")
            yield db

    def _rebuild(self, cause: object) -> None:
        log.warning("Rebuilding %s: %s", self._path, cause)
        self.close()
        try:
            for suffix in ("-journal", ""):
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            self._build_on_disk()
        except _TROUBLE:
            self._build_in_memory()

    def _build_on_disk(self) -> None:
        self._path.touch(mode=0o600)
        self._build()

    def _build_in_memory(self) -> None:
        self.close()
        self._in_memory = sqlite3.connect(":memory:")
        self._build()

    def _build(self) -> None:
        with self._connection() as db:
            db.executescript(_SCHEMA)
            if db.execute("PRAGMA integrity_check").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("it failed its integrity check")
            rows = db.execute("SELECT id, record, size_bytes, stamp FROM captures")
            known = {id_: Entry(_decode(record), *rest) for id_, record, *rest in rows}
            _update(db, known, self._scan(known))


def _update(db: sqlite3.Connection, known: dict[str, Entry], wanted: Iterable[Entry]) -> None:
    entries = {entry.capture.id: entry for entry in wanted}
    with db:
        db.executemany(_DELETE, [(gone,) for gone in known.keys() - entries.keys()])
        db.executemany(_PUT, [_row(new) for id_, new in entries.items() if new != known.get(id_)])


def _row(entry: Entry) -> tuple[object, ...]:
    capture = entry.capture
    recording = capture.state == "recording"
    holding = (capture.id, capture.job.owner, capture.created_at, recording, entry.size_bytes)
    return (*holding, entry.stamp, msgspec.json.encode(capture))


def _decode(record: object) -> Capture:
    if not isinstance(record, bytes):
        raise sqlite3.DatabaseError("a row has no record")
    return msgspec.json.decode(record, type=Capture)
