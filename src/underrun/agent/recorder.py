"""The flight recorder: each step's time and what it went to, in bounded memory.

The training thread writes and the agent's thread reads. Nothing here touches torch or the GPU.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ..protocol import STEP_COLUMNS
from . import get_ident
from .stacks import Stack

ROW = struct.Struct(f"<{len(STEP_COLUMNS)}d")
CAPACITY = 65_536
"""Steps kept: over two minutes of the shortest that we expect, in 4.5 MiB."""
MAX_CALLS = 1000
BATCH = 128
"""Steps packed at once. The job's work leaves our code cold, and a loop runs it thrice as fast."""

_NOTHING = dict.fromkeys((*STEP_COLUMNS[4:-1], "agent"), 0.0)
"""What few steps spend time on: the columns between `gc` and `loader`, and the agent itself."""
_Step = tuple[float, float, float, float, dict[str, float], int]
"""Its end and start, the seconds of `data` and `gc`, the other seconds, and its slowest loader."""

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
    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self.steps = 0
        self.samples: int | None = None
        self.thread: int | None = None
        """The training thread: the one that ends the steps."""
        self.step_ended_at = self.progressed_at = self._began_at = clock()
        self.phase: str | None = None
        """What the training thread is inside of now."""
        self.evaluating = False
        self.calls_s: deque[float] = deque(maxlen=MAX_CALLS)
        """How long the latest calls of a model took, while those are the steps."""
        self.loaders: dict[int, LoaderTimes] = {}
        self.sites: dict[str, Stack] = {}
        """Where the job last saved a checkpoint, compiled, and turned anomaly detection on."""
        self._clock = clock
        self._attributed_s = 0.0
        self._ring = bytearray()
        self._packed = 0
        self._first_timed = 2  # Step 1 has no known start.
        self._unpacked: list[_Step] = []
        # Of the step under way:
        self._spent, self._gc_before_s = _NOTHING, gc_total_s[0]
        self.data_s = self._longest_wait_s = 0.0
        self._slowest_loader = -1

    def on_training_thread(self) -> bool:
        return get_ident() == self.thread

    def end_step(self) -> None:
        """Several threads may call this at once, which costs accuracy and nothing more."""
        now, gc_s = self._clock(), gc_total_s[0]
        began_at, gc_in_step_s = self.step_ended_at, gc_s - self._gc_before_s
        step = now, began_at, self.data_s, gc_in_step_s, self._spent, self._slowest_loader
        # With no call between them, no signal or other thread can part the count from the row.
        self.steps += 1
        self._unpacked.append(step)
        self._spent, self._gc_before_s, self._slowest_loader = _NOTHING, gc_s, -1
        self.data_s = self._longest_wait_s = 0.0
        self.thread, self.step_ended_at, self.phase = get_ident(), now, None
        if self.steps >= self._packed + BATCH:
            self._pack()

    def mark(self) -> float:
        """The clock minus the time already attributed, so that nested phases count once."""
        return self._clock() - self._attributed_s - gc_total_s[0]

    def charge(self, account: str, since: float) -> float:
        """Attributes the time since a mark that nothing else has taken, and returns it."""
        if (seconds := self.mark() - since) <= 0:
            return 0.0
        self._attributed_s += seconds
        self._add(account, seconds)
        return seconds

    def end_wait(self, loader: LoaderTimes, since: float, outer: str | None, restart: bool) -> None:
        """Leaves the phase `data`. A wait in an evaluation pass is charged with that pass."""
        self.phase = outer
        now = self.progressed_at = self._clock()
        seconds = now - self._attributed_s - gc_total_s[0] - since
        if self.evaluating or seconds <= 0.0:
            return
        self._attributed_s += seconds
        self.data_s += seconds
        loader.wait_s += seconds
        if restart:
            self._add("restart", seconds)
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
        packed, unpacked = self._packed, self._unpacked[:]
        first = max(first, self._first_timed, self.steps - CAPACITY + 1)
        start = (first - 1) % CAPACITY * ROW.size
        size = max(min(last, packed) - first + 1, 0) * ROW.size
        wrapped = max(start + size - CAPACITY * ROW.size, 0)
        older = self._ring[start : start + size] + self._ring[:wrapped]
        newer = unpacked[max(first - 1 - packed, 0) : max(last - packed, 0)]
        return b"".join((older, _rows(newer)))

    def durations(self, first: int, last: int) -> list[float]:
        return [row[1] for row in ROW.iter_unpack(self.rows(first, last))]

    def latest_durations(self, count: int) -> list[float]:
        last = self.steps
        return self.durations(last - count + 1, last)

    def recent_step_s(self) -> float:
        """What the next step is likely to take. Few steps are asked, as the pace may be new."""
        return low_median(self.latest_durations(3))

    def end_inference(self) -> None:
        """Any steps that follow are of another kind, so the history begins again."""
        if self.calls_s:
            self.calls_s.clear()
            self._first_timed = self.steps + 2

    def about_work(self) -> dict[str, Any]:
        about: dict[str, Any] = {"age_s": self._clock() - self._began_at}
        if calls := sorted(self.calls_s):
            latency_s = {f"p{q}": calls[len(calls) * q // 100] for q in (50, 95)}
            about |= {"work": "inference", "latency_s": latency_s}
        elif 0 < self.steps == self._first_timed - 2:
            about["work"] = "uncounted"
        return about

    def _add(self, account: str, seconds: float) -> None:
        self._spent = {**self._spent, account: self._spent[account] + seconds}

    def _pack(self) -> None:
        packed = self._packed
        rows = _rows(self._unpacked[:BATCH])
        start, size = packed % CAPACITY * ROW.size, len(rows)
        if self._packed == packed:  # Or another thread has done it meanwhile.
            self._ring[start : start + size] = rows
            del self._unpacked[:BATCH]
            self._packed += BATCH


def _rows(steps: list[_Step]) -> bytes:
    values: list[float] = []
    for ended_at, began_at, data_s, gc_s, spent, loader in steps:
        checkpoint_s, compile_s, evaluation_s, restart_s, own_s = spent.values()
        duration = ended_at - began_at - evaluation_s - own_s
        values += ended_at, duration if duration > 0.0 else 0.0, data_s, gc_s
        values += checkpoint_s, compile_s, evaluation_s, restart_s, loader
    return struct.pack(f"<{len(values)}d", *values)


def low_median(values: list[float]) -> float:
    """Or 0 of none. Importing `statistics` could run a file of that name beside the job."""
    return sorted(values)[(len(values) - 1) // 2] if values else 0.0
