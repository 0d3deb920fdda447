"""Which captures to remove. Nothing here touches the disk or the clock."""

from collections import Counter, deque
from collections.abc import Container, Iterable
from typing import Literal

from underrun.records import Record

MIN_JUMP_S = 3600.0
"""A gap between two prunings that is shorter than this is never taken for a clock jump."""
JUMP_SHARE_OF_MAX_AGE = 0.1
DOUBT_S = 86400.0
"""How long after a jump nothing expires: time for NTP or an operator to set the clock right."""

Limit = Literal["max_age", "owner_share", "max_size"]


class Holding(Record, frozen=True):
    id: str
    owner: str
    created_at: float
    recording: bool
    size_bytes: int


class Clock(Record, frozen=True):
    """What the store remembers of the wall clock, in seconds since the epoch."""

    seen_at: float
    jumped_at: float | None = None

    def advanced_to(self, now: float, max_age_s: float) -> "Clock":
        if now - self.seen_at > max(MIN_JUMP_S, max_age_s * JUMP_SHARE_OF_MAX_AGE):
            return Clock(now, jumped_at=now)
        doubted = self.jumped_at is not None and -MIN_JUMP_S <= now - self.jumped_at < DOUBT_S
        return Clock(now, self.jumped_at if doubted else None)


def surplus(
    holdings: Iterable[Holding],
    *,
    now: float,
    expired_before: float,
    max_size_bytes: int,
    owner_bytes: float,
    administrators: Container[str],
) -> dict[str, Limit]:
    """The ids of the captures to remove, each with the limit that demands it."""
    doomed: dict[str, Limit] = {}
    used: Counter[str] = Counter()
    queues: dict[str, deque[Holding]] = {}
    newest = None
    for holding in sorted(holdings, key=lambda holding: _seniority(holding, now)):
        if not holding.recording and holding.created_at < expired_before:
            doomed[holding.id] = "max_age"
            continue
        used[holding.owner] += holding.size_bytes
        if not holding.recording:
            queues.setdefault(holding.owner, deque()).append(holding)
            newest = holding

    def remove_oldest(owner: str, limit: Limit) -> None:
        holding = queues[owner].popleft()
        used[owner] -= holding.size_bytes
        doomed[holding.id] = limit

    for owner, queue in queues.items():
        while owner not in administrators and used[owner] > owner_bytes and len(queue) > 1:
            remove_oldest(owner, "owner_share")
    # Somebody may be waiting for the newest, so it stays, and it alone pushes out nothing
    # beyond its owner's share.
    if newest:
        queues[newest.owner].pop()
        used[newest.owner] -= max(0, newest.size_bytes - int(owner_bytes))
    while used.total() > max_size_bytes and any(queues.values()):
        largest = max((owner for owner in queues if queues[owner]), key=used.__getitem__)
        remove_oldest(largest, "max_size")
    return doomed


def _seniority(holding: Holding, now: float) -> tuple[bool, float, str]:
    """Oldest first. One dated in the future was made before the clock was set back."""
    return (holding.created_at < now + MIN_JUMP_S, holding.created_at, holding.id)
