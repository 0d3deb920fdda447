"""Notices other threads that keep the GIL from the training thread. Runs on the agent's thread.

This thread needs the GIL too. If it gets it late, somebody was holding it at that instant.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections import deque
from itertools import tee
from os import O_CLOEXEC, O_RDONLY, getpid
from sys import getswitchinterval
from threading import get_native_id
from time import clock_gettime
from typing import NamedTuple

from . import atomic, stacks, thread
from .recorder import gc_total_s

MAX_SAMPLES = 2048
LATE_S = 0.0005
PROBE_S = 0.002
LONG_CALL_S = 0.03
BUSY_SHARE = 0.1
"""A thread that uses less of a core is no suspect."""
_libc = ctypes.PyDLL(None)  # Its calls keep the GIL.
_Line = ctypes.c_char * 96
_Thread = tuple[int, int, str]
"""Its identity, its id in the kernel and its name."""


class Sample(NamedTuple):
    """The fields of `records.recording.GilSample`."""

    at: float
    weight_s: float
    stack: stacks.Stack
    thread: str
    busy_s: float
    waited_s: float
    held: bool


class _Schedule(NamedTuple):
    """One thread's counters."""

    running_s: float
    queued_s: float
    wakeups: float


class _Reading(NamedTuple):
    training_thread: int
    training: _Schedule
    own_queued_s: float
    gc_s: float
    others: dict[_Thread, float]
    """Their CPU seconds."""


class GilWatch:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._last: _Reading | None = None

    def sample(self, training_thread: int, now: float, weight_s: float) -> None:
        """Call it straight after a wait, before anything releases the GIL."""
        before, after = self._last, _read(training_thread)
        self._last = after
        if not (before and after and before.training_thread == training_thread):
            return
        used = _used_s(before, after)
        busy_s = sum(used.values()) - (after.gc_s - before.gc_s)
        if busy_s < BUSY_SHARE * weight_s:
            return
        running_s, queued_s, wakeups = (b - a for a, b in zip(before.training, after.training))
        # Unlike one that sleeps, a thread that waits for the GIL wakes at each switch interval.
        waited_s = max(min(weight_s - running_s, wakeups * getswitchinterval() + queued_s), 0)
        busiest, late_s = max(used, key=used.__getitem__), _late_s(before, after)
        holder: _Thread | None = None
        if late_s > LONG_CALL_S and min(used[busiest], busy_s) > max(late_s / 2, running_s):
            holder = busiest  # It was in one long call, which may be its last.
        elif late_s > LATE_S:
            holder = _probe(after)
        ident, _, name = holder or busiest
        stack = stacks.of_thread(ident) if holder else ()
        if self.samples and self.samples[-1].stack == stack:
            stack = self.samples[-1].stack
        self.samples.append(Sample(now, weight_s, stack, name, busy_s, waited_s, bool(holder)))


def _probe(before: _Reading) -> _Thread | None:
    """Lets go of the GIL for a moment, to see who takes it and keeps it."""
    thread.wait(PROBE_S)
    after = _read(before.training_thread)
    if after is None or _late_s(before, after) <= LATE_S:
        return None
    # A thread that runs on while this one has the GIL does its work without it.
    used = {who: s for who, s in _used_s(before, after).items() if _cpu_s(who[1]) == _cpu_s(who[1])}
    holder = max(used, key=used.__getitem__, default=None)
    least_s = max(after.training.running_s - before.training.running_s, LATE_S)
    return holder if holder and used[holder] > least_s else None


def _used_s(before: _Reading, after: _Reading) -> dict[_Thread, float]:
    return {who: max(s - before.others.get(who, 0.0), 0.0) for who, s in after.others.items()}


def _late_s(before: _Reading, after: _Reading) -> float:
    """How long the latest wait went on for want of the GIL."""
    return thread.late_s() - (after.own_queued_s - before.own_queued_s)


def _read(training_thread: int) -> _Reading | None:
    """`None` if there is no other thread, or the kernel does not count."""
    threads = stacks.python_threads()[: stacks.MAX_THREADS]
    # Python did not start a dummy. Autograd's threads are such, and do the training thread's work.
    others = [t for t in threads if t[1] and t[0] != training_thread and t[2][:6] != "Dummy-"]
    native = next((native for ident, native, _ in threads if ident == training_thread), None)
    # After a fork, Python still gives the main thread the id that it had in the parent.
    if not (others and native and (training := _schedule(native) or _schedule(getpid()))):
        return None
    own = _schedule(get_native_id())
    used = {who: _cpu_s(who[1]) for who in others}
    return own and _Reading(training_thread, training, own.queued_s, gc_total_s[0], used)


def _cpu_s(native_id: int) -> float:
    # The kernel's id for the thread's clock. `pthread_getcpuclockid` crashes on one that has ended.
    with contextlib.suppress(OSError):
        return clock_gettime(~native_id << 3 | 6)
    return 0.0


def _schedule(native_id: int) -> _Schedule | None:
    """The job cannot run while the file is open, and so never sees its descriptor."""
    path, text = b"/proc/self/task/%d/schedstat" % native_id, _Line()
    opened, to_close = tee(atomic.call(_libc.open, path, O_RDONLY | O_CLOEXEC))
    atomic.run(map(_libc.read, opened, [text], [len(text) - 1]), map(_libc.close, to_close))
    if len(fields := text.value.split()) != 3:
        return None
    return _Schedule(_cpu_s(native_id), int(fields[1]) / 1e9, int(fields[2]))
