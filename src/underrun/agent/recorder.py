"""The flight recorder: each step's time and what it went to, in fixed memory.

The training thread writes and the link's thread reads. Nothing here touches torch or the GPU.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any, TypeVar

from ..protocol import PHASES, STEP_COLUMNS
from .stacks import Stack

ROW = struct.Struct(f"<{len(STEP_COLUMNS)}d")
CAPACITY = 65_536
"""Steps kept: over two minutes of the shortest steps that we expect, in 4.5 MiB."""
MAX_LOADERS = 16
MAX_SIGNS = 4096
ROUTINE_WITHIN_STEPS = 8
"""Steps and not seconds, so that a job's passes count the same way whatever its pace."""

DATA, GC, CHECKPOINT, COMPILE, EVALUATION = range(len(PHASES))
RESTART, LOADER = len(PHASES), len(PHASES) + 1
_NOTHING_SPENT = [0.0] * LOADER + [-1.0]
_pack, _ROW_BYTES = ROW.pack_into, ROW.size

S = TypeVar("S")
T = TypeVar("T")
Mark = tuple[float, float]
"""An instant, and all the time that had been charged to phases by then."""

gc_pauses_s: deque[float] = deque(maxlen=CAPACITY)
"""Not yet charged. A collection on any thread holds the GIL, and so the training thread."""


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
        self.evaluating_since: Mark | None = None
        self.loaders: dict[object, Loader] = {}
        self.feeder: Loader | None = None
        """The loader that is feeding training, outside evaluation passes."""
        self.sites: dict[str, Stack] = {}
        """Where the job last saved a checkpoint, and last compiled."""
        self._rows = bytearray()
        self._spent = _NOTHING_SPENT[:]
        self._charged_s = self._ours_s = self._longest_wait_s = 0.0
        self._signs: dict[object, tuple[int, bool]] = {}
        self._has_been_fed = False

    def end_step(self) -> None:
        """Several threads may call this at once, which costs accuracy and nothing more."""
        if self.evaluating_since is not None:
            self._end_evaluation()
        if gc_pauses_s:
            self._charge_collections()
        spent, self._spent = self._spent, _NOTHING_SPENT[:]
        now = perf_counter()
        duration = now - self.step_ended_at - spent[EVALUATION] - self._ours_s
        self.step_ended_at = now
        if self.steps:
            offset = (self.steps - 1) % CAPACITY * _ROW_BYTES
            _pack(self._rows, offset, now, duration if duration > 0 else 0.0, *spent)
        else:  # The first step has no known start.
            self._rows = bytearray(CAPACITY * _ROW_BYTES)
        self.thread = get_ident()
        self._longest_wait_s = self._ours_s = 0.0
        self.steps += 1

    def mark(self) -> Mark:
        if gc_pauses_s:
            self._charge_collections()
        return perf_counter(), self._charged_s

    def charge(self, phase: int | None, since: Mark) -> float:
        """Charges the time since a mark that no other phase has taken, and returns it.

        With no phase it is the agent's own time, which is left out of the step.
        """
        if gc_pauses_s:
            self._charge_collections()
        own_s = perf_counter() - since[0] - (self._charged_s - since[1])
        if own_s <= 0:
            return 0.0
        self._charged_s += own_s
        if phase is None:
            self._ours_s += own_s
        else:
            self._spent[phase] += own_s
        return own_s

    def turn_to(self, loader: Loader, with_grad: bool) -> None:
        """Tells training from evaluation, before a fetch that is not the feeder's usual one."""
        if self.phase == DATA:  # A dataset that reads from a loader of its own.
            return
        if loader.last_step < self.steps:
            loader.batches_as_a_guest = 0 if loader.last_step == self.steps - 1 else 1
        elif loader.batches_as_a_guest:
            loader.batches_as_a_guest += 1
        if with_grad and not loader.batches_as_a_guest:
            self.feeder, self._has_been_fed = loader, True
            self._end_evaluation()
        elif not with_grad or (loader.batches_as_a_guest > 2 and self._has_been_fed):
            self.see_sign_of_evaluation(loader)

    def wait_for(self, loader: Loader, fetch: Callable[[S], T], source: S, restart: bool) -> T:
        """Times a fetch. This is `mark` and `charge` spelt out, as it runs in every step."""
        loader.last_step, outer = self.steps, self.phase
        if outer == DATA:
            return fetch(source)
        if gc_pauses_s:
            self._charge_collections()
        self.phase, free_s = DATA, perf_counter() - self._charged_s
        try:
            return fetch(source)
        finally:
            self.phase = outer
            if gc_pauses_s:
                self._charge_collections()
            now = self.progressed_at = perf_counter()
            wait_s = now - self._charged_s - free_s
            if wait_s > 0 and self.evaluating_since is None:
                spent = self._spent
                spent[DATA] += wait_s
                self._charged_s += wait_s
                loader.wait_s += wait_s
                if restart:
                    spent[RESTART] += wait_s
                if wait_s > self._longest_wait_s:
                    self._longest_wait_s, spent[LOADER] = wait_s, loader.index

    def see_sign_of_evaluation(self, source: object) -> None:
        """A sign that keeps coming from one source, like a GAN's `eval()`, is part of training."""
        step, routine = self._signs.get(source, (-ROUTINE_WITHIN_STEPS, False))
        if step < self.steps:
            routine = self.steps - step <= ROUTINE_WITHIN_STEPS
            if len(self._signs) > MAX_SIGNS:
                self._signs.clear()
            self._signs[source] = self.steps, routine
        if not routine and self.steps > 1 and self.evaluating_since is None:
            self.evaluating_since, self.feeder = self.mark(), None

    def _end_evaluation(self) -> None:
        since, self.evaluating_since = self.evaluating_since, None
        if since is not None:
            self.charge(EVALUATION, since)

    def _charge_collections(self) -> None:
        try:
            while gc_pauses_s:
                pause_s = gc_pauses_s.popleft()
                self._spent[GC] += pause_s
                self._charged_s += pause_s
        except IndexError:  # Another thread took the last.
            pass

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
