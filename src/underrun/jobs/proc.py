"""What /proc says of a process. All but `environment` is open to an unprivileged daemon."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from underrun.records import Record

PROC = Path("/proc")
MAX_ANCESTORS = 64
"""Real trees are far shallower. This bounds the cost of one that is not."""
MAX_READ_BYTES = 256 * 1024


class Process(Record, frozen=True):
    pid: int
    parent: int
    start_ticks: int
    name: str
    uids: tuple[int, ...]
    """Real, effective, saved and file system."""
    namespace_depth: int
    """How many PID namespaces it is below that of /proc."""


def process(proc: Path, pid: int | Literal["self"]) -> Process | None:
    """`None` if it is gone or hidden."""
    # A process chooses its own name, which may hold brackets and spaces.
    head, _, tail = read(proc, pid, "stat").rpartition(")")
    status = dict(line.partition(":")[::2] for line in read(proc, pid, "status").split("\n"))
    if not tail or "Uid" not in status:
        return None
    fields = tail.split()
    return Process(
        pid=int(head.partition("(")[0]),
        parent=int(fields[1]),
        start_ticks=int(fields[19]),
        name=head.partition("(")[2],
        uids=tuple(map(int, status["Uid"].split())),
        namespace_depth=len(status.get("NSpid", "").split()[1:]),
    )


def ancestors(proc: Path, child: Process) -> Iterator[Process]:
    """The parent first."""
    for _ in range(MAX_ANCESTORS):
        parent = process(proc, child.parent)
        if parent is None or parent.start_ticks > child.start_ticks:  # Its pid was reused.
            return
        yield (child := parent)


def command(proc: Path, pid: int) -> list[str]:
    return read(proc, pid, "cmdline").rstrip("\0").split("\0")


def environment(proc: Path, pid: int) -> dict[str, str]:
    """Empty for another user's process, unless the daemon is root."""
    return dict(entry.partition("=")[::2] for entry in read(proc, pid, "environ").split("\0"))


def read(proc: Path, *names: object, max_bytes: int = MAX_READ_BYTES) -> str:
    """Empty if the file is gone or closed to us."""
    try:
        with open(os.path.join(proc, *map(str, names)), "rb") as file:
            return file.read(max_bytes).decode(errors="replace")
    except OSError:
        return ""
