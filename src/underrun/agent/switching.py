"""Takes the GIL at a fair moment, for a sample of code that runs in short stretches.

Python hands the GIL over after 5 ms, or at the next call that releases it. So a transform of 2 ms
would always pass for the tensor op after it. The interval is cut for one short wait, unseen.
"""

from __future__ import annotations

import functools
import os
import sys
from random import Random
from sys import getswitchinterval, setswitchinterval

from . import thread

QUICK_S = 0.000_103
"""No value that a job would choose."""
LONGEST_WAIT_S = 0.01
_HALF_A_TICK_S = 5e-7  # Python rounds the interval down to microseconds.
_jobs_s = [getswitchinterval()]


def install() -> None:
    """Shows the job its own interval at all times, and gives it back to a forked child."""

    @functools.wraps(getswitchinterval)
    def shown() -> float:
        return _jobs_interval_s()

    sys.getswitchinterval = shown
    os.register_at_fork(after_in_child=_restore)


def wait_a_moment(jitter: Random) -> None:
    _jobs_s[0] = _jobs_interval_s()
    if _jobs_s[0] > QUICK_S:
        setswitchinterval(QUICK_S + _HALF_A_TICK_S)
    thread.wait(jitter.uniform(0, LONGEST_WAIT_S))
    _restore()


def _is_ours(interval_s: float) -> bool:
    return abs(interval_s - QUICK_S) < _HALF_A_TICK_S


def _jobs_interval_s() -> float:
    return _jobs_s[0] if _is_ours(now_s := getswitchinterval()) else now_s


def _restore() -> None:
    """Unless the job has set another since."""
    if _is_ours(getswitchinterval()):
        setswitchinterval(_jobs_s[0] + _HALF_A_TICK_S)
