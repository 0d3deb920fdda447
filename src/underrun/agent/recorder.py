"""The flight recorder: each step's time and what it went to, in fixed memory.

The training thread writes and the link's thread reads. Nothing here touches torch or the GPU.
"""

from __future__ import annotations

import struct
from threading import get_ident
from time import perf_counter
from typing import Any

from ..protocol import PHASES, STEP_COLUMNS

ROW = struct.Struct(f"<{len(STEP_COLUMNS)}d")
CAPACITY = 65_536
"""Steps kept: over two minutes of the shortest steps that we expect, in 4.5 MiB."""
MAX_LOADERS = 16

DATA, GC, CHECKPOINT, COMPILE, EVALUATION = range(len(PHASES))
RESTART, LOADER, OURS = range(len(PHASES), len(PHASES) + 3)
_NOTHING_SPENT = (0.0,) * LOADER + (-1.0, 0.0)


class Loader:
    """One DataLoader of the job."""

    def __init__(self, index: int, facts: dict[str, Any]) -> None:
        self.index = index
        self.facts = facts
        self.batches = self.restarts = 0
        self.wait_s = 0.0
        self.last_step = -2
        self.batches_as_a_guest = 0
        """Batches in this step, if it gave none in the step before."""


class Recorder:
    def __init__(self) -> None:
        self.steps = 0
        self.samples: int | None = None
        self.thread: int | None = None
        """The training thread: the one that ended the last step."""
        self.step_ended_at = self.progressed_at = perf_counter()
        self.phase: int | None = None
        """What the training thread is inside of now."""
        self.charged_s = 0.0
        """All the time charged to phases so far. A span subtracts what was charged inside it."""
        self.evaluating_since: float | None = None
        self.loaders: dict[object, Loader] = {}
        self._rows = bytearray()
        self._spent = list(_NOTHING_SPENT)
        self._longest_wait_s = self._charged_before_evaluation_s = 0.0
        self._last_sign_step = self._evaluation_step = -2
        self._feeder: Loader | None = None

    def end_step(self) -> None:
        if self.evaluating_since is not None:
            self._end_evaluation()
        now = perf_counter()
        spent, self._spent = self._spent, list(_NOTHING_SPENT)
        if self.steps:
            duration = now - self.step_ended_at - spent[EVALUATION] - spent.pop()
            offset = (self.steps - 1) % CAPACITY * ROW.size
            ROW.pack_into(self._rows, offset, now, duration, *spent)
        else:  # The first step has no known start.
            self._rows = bytearray(CAPACITY * ROW.size)
        self.thread = get_ident()
        self.step_ended_at = now
        self._longest_wait_s = 0.0
        self.steps += 1

    def charge(self, phase: int, started_at: float, charged_before_s: float) -> float:
        """Charges the time since `started_at`, less what has been charged since, and returns it."""
        own_s = max(perf_counter() - started_at - (self.charged_s - charged_before_s), 0.0)
        self._spent[phase] += own_s
        self.charged_s += own_s
        return own_s

    def begin_fetch(self, loader: Loader, with_grad: bool) -> None:
        """Tells training from evaluation by the loader that is asked, and by the grad mode."""
        feeder = self._feeder
        if loader.last_step < self.steps:
            fed_the_last_step = loader.last_step == self.steps - 1
            loader.batches_as_a_guest = 0 if fed_the_last_step else 1
        elif loader.batches_as_a_guest:
            loader.batches_as_a_guest += 1
        loader.last_step = self.steps
        displaces_the_feeder = (
            loader.batches_as_a_guest > 2
            and feeder is not None
            and feeder is not loader
            and feeder.last_step >= self.steps - 1
        )
        if not with_grad or displaces_the_feeder:
            self.see_sign_of_evaluation()
        elif not loader.batches_as_a_guest:
            self._feeder = loader
            self._end_evaluation()

    def end_fetch(
        self, loader: Loader, started_at: float, charged_before_s: float, restart: bool
    ) -> None:
        self.progressed_at = perf_counter()
        if self.evaluating_since is not None:
            return
        wait_s = self.charge(DATA, started_at, charged_before_s)
        loader.wait_s += wait_s
        if restart:
            self._spent[RESTART] += wait_s
        if wait_s >= self._longest_wait_s:
            self._longest_wait_s, self._spent[LOADER] = wait_s, loader.index

    def see_sign_of_evaluation(self) -> None:
        """A sign that shows in every step, like a frozen layer's `eval()`, is part of the step."""
        previous, self._last_sign_step = self._last_sign_step, self.steps
        if previous < self.steps - 1 and self.steps > 1:
            self._evaluation_step = self.steps
        if self._evaluation_step == self.steps and self.evaluating_since is None:
            self._charged_before_evaluation_s = self.charged_s
            self.evaluating_since = perf_counter()

    def _end_evaluation(self) -> None:
        since, self.evaluating_since = self.evaluating_since, None
        if since is not None:
            self.charge(EVALUATION, since, self._charged_before_evaluation_s)

    def rows(self, first: int, last: int) -> bytes:
        """The packed rows of steps `first` to `last`, counted from 1, as far as they are kept."""
        first = max(first, 2, self.steps - CAPACITY + 2)
        if first > last:
            return b""
        start, stop = (first - 2) % CAPACITY * ROW.size, ((last - 2) % CAPACITY + 1) * ROW.size
        rows = self._rows
        return bytes(rows[start:stop] if start < stop else rows[start:] + rows[:stop])

    def durations(self, first: int, last: int) -> list[float]:
        return [row[1] for row in ROW.iter_unpack(self.rows(first, last))]

    def latest_durations(self, count: int) -> list[float]:
        last = self.steps
        return self.durations(last - count + 1, last)

    def recent_step_s(self) -> float:
        """What the next step is likely to take. Few steps are asked, as the pace may be new."""
        return sorted(self.latest_durations(3) or [0.0])[-2:][0]
