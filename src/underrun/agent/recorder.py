"""The flight recorder: each step's time and what it went to, in fixed memory.

The training thread writes and the link's thread reads. Nothing here touches torch or the GPU.

A job's own work leaves our code cold in the processor, where it runs several times more slowly
than in a loop. So a step only notes running totals, and rows are made from those in batches.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from operator import sub
from threading import RLock, get_ident
from time import perf_counter
from typing import Any, TypeVar

from ..protocol import PHASES, STEP_COLUMNS
from .stacks import Stack

ROW = struct.Struct(f"<{len(STEP_COLUMNS)}d")
BATCH, BATCHES = 128, 512
"""The steps kept are over two minutes of the shortest that we expect, in 4.5 MiB."""
MAX_LOADERS = 16
MAX_SIGNS = 4096
ROUTINE_WITHIN_STEPS = 8
"""Steps and not seconds, so that a job's passes count the same way whatever its pace."""

DATA, GC, CHECKPOINT, COMPILE, EVALUATION = range(len(PHASES))
RESTART, AGENT = len(PHASES), len(PHASES) + 1
"""Waits at the start of an epoch, and the agent's own time, which is left out of the step."""
_RARE = (CHECKPOINT, COMPILE, EVALUATION, RESTART, AGENT)
_NOTHING_RARE = (0.0,) * len(_RARE)

S = TypeVar("S")
T = TypeVar("T")
Mark = float
"""An instant on a clock that stands still for whatever has been charged."""
Totals = tuple[float, float, float, tuple[float, ...], int]
"""At a step's end: the clock, all data waits, collections and `_RARE`, and its slowest loader."""

gc_total_s = [0.0]
"""A collection on any thread holds the GIL, and so the training thread."""


def nobody() -> None:
    """Like a weak reference that is dead."""


class Loader:
    """One DataLoader of the job."""

    def __init__(self, index: int, facts: dict[str, Any]) -> None:
        self.index = index
        self.facts = facts
        self.iterator: Callable[[], Any] = nobody
        """Refers to the one that gave its last batch."""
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
        """The training thread: the one that ends the steps."""
        self.on_training_thread: Callable[[], object] = nobody
        self.traced = False
        """Whether our profiler is on."""
        self.step_ended_at = self.progressed_at = perf_counter()
        self.phase: int | None = None
        """What the training thread is inside of now."""
        self.evaluating_since: Mark | None = None
        self.loaders: dict[object, Loader] = {}
        self.feeder: Loader | None = None
        """The loader that is feeding training, outside evaluation passes."""
        self.sites: dict[str, Stack] = {}
        """Where the job last saved a checkpoint, and last compiled."""
        self.data_s = self.rare_s = 0.0
        """All the time charged to waits for data, and by `charge`."""
        self.longest_wait_s, self.slowest_loader = 0.0, -1
        """In this step."""
        self._rare = _NOTHING_RARE
        self._batch: list[Totals] = [(self.step_ended_at, 0.0, gc_total_s[0], self._rare, -1)]
        """It begins with the last of the batch before."""
        self._ring: list[list[Totals] | bytes] = [self._batch] + [b""] * (BATCHES - 1)
        self._pack_at = BATCH
        self._signs: dict[object, tuple[int, bool]] = {}
        self._has_been_fed = False

    def adopt_this_thread(self) -> None:
        """Asking a lock whether one holds it is cheaper than comparing threads' ids."""
        if not self.on_training_thread():
            lock: Any = RLock()
            lock.acquire()
            self.thread, self.on_training_thread = get_ident(), lock._is_owned

    def end_step(self) -> None:
        """Several threads may call this at once, which costs accuracy and nothing more."""
        if self.evaluating_since is not None:
            self._end_evaluation()
        now = self.step_ended_at = perf_counter()
        self.steps += 1
        self._batch.append((now, self.data_s, gc_total_s[0], self._rare, self.slowest_loader))
        self.longest_wait_s = 0.0
        if self.steps >= self._pack_at:
            self._pack_batch()

    def mark(self) -> Mark:
        return perf_counter() - self.data_s - gc_total_s[0] - self.rare_s

    def charge(self, account: int, since: Mark) -> float:
        """Charges the time since a mark that nothing else has taken, and returns it."""
        own_s = max(self.mark() - since, 0.0)
        self.rare_s += own_s
        self._add_rare(account, own_s)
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
        """Times a fetch. `feeding` spells this out for the feeder's usual one."""
        loader.last_step, outer = self.steps, self.phase
        if outer == DATA:
            return fetch(source)
        self.phase, began = DATA, self.mark()
        try:
            return fetch(source)
        finally:
            self.phase, self.progressed_at = outer, perf_counter()
            wait_s = self.mark() - began
            if wait_s > 0 and self.evaluating_since is None:
                self.data_s += wait_s
                loader.wait_s += wait_s
                if restart:
                    self._add_rare(RESTART, wait_s)
                if wait_s > self.longest_wait_s:
                    self.longest_wait_s, self.slowest_loader = wait_s, loader.index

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

    def _add_rare(self, account: int, seconds: float) -> None:
        totals = list(self._rare)
        totals[_RARE.index(account)] += seconds
        self._rare = tuple(totals)

    def _pack_batch(self) -> None:
        """Readers need no lock, as a place in the ring only gains rows or changes their form."""
        if self.steps >= self._pack_at:  # Else another thread has just done it.
            full, number = self._batch, self._pack_at // BATCH
            # Python 3.9 may run a signal handler between counting a step and noting it.
            due = BATCH + 1 + self.steps - self._pack_at
            full[:] = (full[:1] * (due - len(full)) + full)[-due:]
            self._pack_at += BATCH
            self._batch = self._ring[number % BATCHES] = full[BATCH:]
            self._ring[(number - 1) % BATCHES] = _rows(full[: BATCH + 1])

    def rows(self, first: int, last: int) -> bytes:
        """The packed rows of steps `first` to `last`, counted from 1, as far as they are kept."""
        first = max(first, 2, self.steps - BATCH * (BATCHES - 1) + 1)  # Step 1 has no known start.
        if first > last:
            return b""
        pieces = []
        for number in range((first - 1) // BATCH, (last - 1) // BATCH + 1):
            batch, before = self._ring[number % BATCHES], number * BATCH
            start, stop = max(first - 1 - before, 0), min(last - before, BATCH)
            if isinstance(batch, bytes):
                pieces.append(batch[start * ROW.size : stop * ROW.size])
            else:
                pieces.append(_rows(batch[start : stop + 1]))
        return b"".join(pieces)

    def durations(self, first: int, last: int) -> list[float]:
        return [row[1] for row in ROW.iter_unpack(self.rows(first, last))]

    def latest_durations(self, count: int) -> list[float]:
        last = self.steps
        return self.durations(last - count + 1, last)

    def recent_step_s(self) -> float:
        """What the next step is likely to take. Few steps are asked, as the pace may be new."""
        return sorted(self.latest_durations(3) or [0.0])[-2:][0]


def _rows(totals: list[Totals]) -> bytes:
    """A row for each step between the totals."""
    rows, pack = [], ROW.pack
    for (then, data_then, gc_then, rare_then, _), (now, data, gc, rare, loader) in zip(
        totals, totals[1:]
    ):
        saving, compiling, evaluating, restarting, ours = (
            _NOTHING_RARE if rare is rare_then else map(sub, rare, rare_then)
        )
        duration = now - then - evaluating - ours
        rows.append(
            pack(
                now, duration if duration > 0.0 else 0.0, data - data_then, gc - gc_then,
                saving, compiling, evaluating, restarting, loader if data > data_then else -1,
            )
        )  # fmt: skip
    return b"".join(rows)
