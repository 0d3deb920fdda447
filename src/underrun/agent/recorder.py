"""The flight recorder: each step's time and what it went to, in bounded memory.

The training thread writes and the agent's thread reads. Nothing here touches torch or the GPU.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ..protocol import PHASES, STEP_COLUMNS
from . import get_ident
from .stacks import Stack

ROW = struct.Struct(f"<{len(STEP_COLUMNS)}d")
CAPACITY = 65_536
"""Steps kept: over two minutes of the shortest that we expect, in 4.5 MiB."""

_ACCOUNTS = dict.fromkeys((*PHASES, "restart", "agent"), 0.0)
"""The columns between `duration` and `loader`, then the agent's own time, which is no column."""

gc_total_s = [0.0]
"""A collection on any thread holds the GIL, and so the training thread."""


class LoaderTimes:
    """One DataLoader of the job."""

    def __init__(self, index: int, facts: dict[str, Any]) -> None:
        self.index = index
        self.facts = facts
        self.batches = self.restarts = 0
        self.wait_s = 0.0
        self.last_step, self.occasional = -2, 0
        """The step of its last batch, and its batches in that step if it gave none just before."""


class Recorder:
    _longest_wait_s: float
    _slowest_loader: int

    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self.steps = 0
        self.samples: int | None = None
        self.thread: int | None = None
        """The training thread: the one that ends the steps."""
        self.step_ended_at = self.progressed_at = clock()
        self.phase: str | None = None
        """What the training thread is inside of now."""
        self.evaluating = False
        self.loaders: dict[int, LoaderTimes] = {}
        self.sites: dict[str, Stack] = {}
        """Where the job last saved a checkpoint, and last compiled."""
        self._clock = clock
        self._attributed_s = 0.0
        self._ring = bytearray()
        self._begin_step()

    def on_training_thread(self) -> bool:
        return get_ident() == self.thread

    def end_step(self) -> None:
        """Several threads may call this at once, which costs accuracy and nothing more."""
        now, spent = self._clock(), self._spent
        spent["gc"] = gc_total_s[0] - self._gc_before_s
        *columns, own_s = spent.values()
        duration = now - self.step_ended_at - spent["evaluation"] - own_s
        row = ROW.pack(now, duration if duration > 0 else 0.0, *columns, self._slowest_loader)
        # With no call between them, no signal or other thread can part these three lines.
        start = self.steps % CAPACITY * ROW.size
        self._ring[start : start + ROW.size] = row
        self.steps += 1
        self.thread, self.step_ended_at, self.phase = get_ident(), now, None
        self._begin_step()

    def mark(self) -> float:
        """The clock minus the time already attributed, so that nested phases count once."""
        return self._clock() - self._attributed_s - gc_total_s[0]

    def charge(self, account: str, since: float) -> float:
        """Attributes the time since a mark that nothing else has taken, and returns it."""
        if (seconds := self.mark() - since) <= 0:
            return 0.0
        self._attributed_s += seconds
        self._spent[account] += seconds
        return seconds

    def end_wait(self, loader: LoaderTimes, since: float, outer: str | None, restart: bool) -> None:
        """Leaves the phase `data`. A wait in an evaluation pass is charged with that pass."""
        self.phase, self.progressed_at = outer, self._clock()
        if self.evaluating:
            return
        seconds = self.charge("data", since)
        loader.wait_s += seconds
        if restart:
            self._spent["restart"] += seconds
        if seconds > self._longest_wait_s:
            self._longest_wait_s, self._slowest_loader = seconds, loader.index

    def enter(self, phase: str) -> str | None:
        """Returns the enclosing phase, for `leave`."""
        outer, self.phase = self.phase, phase
        return outer

    def leave(self, outer: str | None) -> None:
        self.phase, self.progressed_at = outer, self._clock()

    def rows(self, first: int, last: int) -> bytes:
        """The packed rows of steps `first` to `last`, counted from 1, as far as they are kept."""
        first = max(first, 2, self.steps - CAPACITY + 1)  # Step 1 has no known start.
        start, size = (first - 1) % CAPACITY * ROW.size, max(last - first + 1, 0) * ROW.size
        wrapped = max(start + size - CAPACITY * ROW.size, 0)
        return bytes(self._ring[start : start + size] + self._ring[:wrapped])

    def durations(self, first: int, last: int) -> list[float]:
        return [row[1] for row in ROW.iter_unpack(self.rows(first, last))]

    def latest_durations(self, count: int) -> list[float]:
        last = self.steps
        return self.durations(last - count + 1, last)

    def recent_step_s(self) -> float:
        """What the next step is likely to take. Few steps are asked, as the pace may be new."""
        return low_median(self.latest_durations(3))

    def _begin_step(self) -> None:
        self._spent = _ACCOUNTS.copy()
        self._gc_before_s = gc_total_s[0]
        self._longest_wait_s, self._slowest_loader = 0.0, -1


def low_median(values: list[float]) -> float:
    """Or 0 of none. Importing `statistics` could run a file of that name beside the job."""
    return sorted(values)[(len(values) - 1) // 2] if values else 0.0
