"""The agent's one thread, which the job does not see and on which none of its code runs.

It is no `threading.Thread`, so it is not in `threading.enumerate()` and nobody joins it.

Python collects garbage on whichever thread happens to allocate past a threshold, and runs the
finalizers there, which aborts Tcl and breaks sqlite3. So the thresholds are raised while this
thread runs, and restored while it waits. A collection that falls due meanwhile happens at the job's
next allocation after that.
"""

from __future__ import annotations

import _thread
import ctypes
import functools
import gc
import os
from _signal import SIG_BLOCK, pthread_sigmask, valid_signals  # type: ignore[import-not-found]
from collections import deque
from collections.abc import Callable, Iterator
from gc import disable, enable, get_threshold, isenabled, set_threshold
from itertools import chain, compress, starmap
from math import ceil
from time import perf_counter
from types import BuiltinFunctionType
from typing import Any

from . import atomic, start_new_thread

RAISED = 200_003
"""More objects than this thread ever makes at once. If it hangs, the job still collects."""
_PR_SET_NAME = 15
_libc = ctypes.CDLL(None)
_thresholds = list(get_threshold())
"""The job's, as of the last time that they were raised."""
_late_s = [0.0]


class _PollRequest(ctypes.Structure):
    _fields_ = (("fd", ctypes.c_int), ("events", ctypes.c_short), ("revents", ctypes.c_short))


def install() -> None:
    """Shows the job its own thresholds at all times, and gives them back to a forked child."""

    @functools.wraps(get_threshold)
    def shown() -> Any:
        return _jobs_thresholds()

    gc.get_threshold = shown
    os.register_at_fork(after_in_child=_restore_thresholds)


def start(function: Callable[[], None]) -> None:
    """Raises RuntimeError if no thread can be started."""
    # gevent replaces only the usual name. A green thread would stall the job in `wait`.
    starters = (start_new_thread, getattr(_thread, "start_new", None))
    starter = next((s for s in starters if isinstance(s, BuiltinFunctionType)), None)
    if starter is None:
        raise RuntimeError("threads were monkey-patched before underrun was imported")
    # A signal that landed on this thread would not wake the job's from a blocking call.
    blocking = atomic.call(pthread_sigmask, SIG_BLOCK, valid_signals())
    steps = chain(_raising_thresholds(), blocking, atomic.call(_run, function))
    starter(deque(maxlen=0).extend, (steps,))


def wait(seconds: float, descriptor: int = -1, events: int = 0) -> bool:
    """Sleeps, or waits until a descriptor is ready. This thread must block nowhere else."""
    request = _PollRequest(descriptor, events, 0)
    # Unlike `select.poll`, this makes no object that could set off a collection.
    polling = atomic.call(_libc.poll, ctypes.byref(request), 1, ceil(seconds * 1000))
    raising, due_at = _raising_thresholds(), perf_counter() + ceil(seconds * 1000) / 1000
    atomic.run(atomic.call(set_threshold, *_jobs_thresholds()), polling, raising)
    _late_s[0] = perf_counter() - due_at
    return bool(request.revents)


def late_s() -> float:
    """How long the latest wait overran, for want of the GIL or of a core."""
    return _late_s[0]


def return_free_memory() -> None:
    if hasattr(_libc, "malloc_trim"):  # Only glibc has it.
        _libc.malloc_trim(0)


def _run(function: Callable[[], None]) -> None:
    try:
        _libc.prctl(_PR_SET_NAME, b"underrun", 0, 0, 0)  # For `top -H`.
        function()
    finally:
        _restore_thresholds()


def _raising_thresholds() -> Iterator[Any]:
    """Reading them makes a tuple, so collection is off for that instant. A first of 0 means off."""
    was_enabled: list[bool] = []
    too_low = map(range(1, RAISED).__contains__, _thresholds)
    # A DataLoader worker may have two such threads for a moment.
    jobs = filter(((RAISED,) * 3).__ne__, atomic.call(get_threshold))
    return chain(
        map(was_enabled.append, atomic.call(isenabled)),
        atomic.call(disable),
        map(_thresholds.__setitem__, [slice(None)], jobs),
        starmap(set_threshold, compress([(RAISED,) * 3], too_low)),
        starmap(enable, compress([()], was_enabled)),
    )


def _jobs_thresholds() -> tuple[int, ...]:
    """The job may have set some of them since they were raised."""
    return tuple(
        [kept if now == RAISED else now for now, kept in zip(get_threshold(), _thresholds)]
    )


def _restore_thresholds() -> None:
    set_threshold(*_jobs_thresholds())
