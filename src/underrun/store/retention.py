"""Which captures to remove. Nothing here touches the disk or the clock."""

from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable
from typing import Literal

from underrun.records import Record

MIN_JUMP_S = 3600.0
"""A gap between two prunings that is shorter than this is never taken for a clock jump."""
JUMP_SHARE_OF_MAX_AGE = 0.1
EXPIRY_PAUSE_S = 86400.0
"""How long after a jump nothing expires: time for NTP or an operator to set the clock right."""

Limit = Literal["max_age", "owner_share", "max_size"]


class DiskUse(Record, frozen=True):
    """What the store keeps in memory of a capture, to list and prune without reading them all."""

    id: str
    owner: str
    created_at: float
    recording: bool
    size_bytes: int
    job_id: str = ""


class Clock(Record, frozen=True):
    """When the store last pruned, and when the wall clock last jumped. Seconds since the epoch."""

    seen_at: float
    jumped_at: float | None = None

    def advanced_to(self, now: float, max_age_s: float) -> "Clock":
        if now - self.seen_at > max(MIN_JUMP_S, max_age_s * JUMP_SHARE_OF_MAX_AGE):
            return Clock(now, jumped_at=now)
        paused = self.jumped_at is not None and -MIN_JUMP_S <= now - self.jumped_at < EXPIRY_PAUSE_S
        return Clock(now, self.jumped_at if paused else None)


def select_removals(
    captures: Iterable[DiskUse],
    *,
    now: float,
    expired_before: float,
    max_size_bytes: int,
    owner_bytes: float,
    administrators: Container[str],
) -> dict[str, Limit]:
    """The ids of the captures to remove, each with the limit that demands it."""
    removals: dict[str, Limit] = {}
    used: Counter[str] = Counter()
    queues: defaultdict[str, deque[DiskUse]] = defaultdict(deque)
    newest = None
    for capture in sorted(captures, key=lambda capture: _age_order(capture, now)):
        if not capture.recording and capture.created_at < expired_before:
            removals[capture.id] = "max_age"
            continue
        used[capture.owner] += capture.size_bytes
        if not capture.recording:
            queues[capture.owner].append(capture)
            newest = capture

    def remove_oldest(owner: str, limit: Limit) -> None:
        capture = queues[owner].popleft()
        used[owner] -= capture.size_bytes
        removals[capture.id] = limit

    for owner, queue in queues.items():
        while owner not in administrators and used[owner] > owner_bytes and len(queue) > 1:
            remove_oldest(owner, "owner_share")
    # Somebody may be waiting for the newest, so it stays. It counts only up to its owner's
    # share, so that one huge capture does not empty the store.
    if newest:
        queues[newest.owner].pop()
        used[newest.owner] -= max(0, newest.size_bytes - int(owner_bytes))
    while used.total() > max_size_bytes and any(queues.values()):
        largest = max((owner for owner in queues if queues[owner]), key=used.__getitem__)
        remove_oldest(largest, "max_size")
    return removals


def _age_order(capture: DiskUse, now: float) -> tuple[bool, float, str]:
    """Oldest first. One dated in the future was made before the clock was set back."""
    return (capture.created_at < now + MIN_JUMP_S, capture.created_at, capture.id)
