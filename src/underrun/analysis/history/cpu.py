"""The job is short of CPU: every line of it is slow, so none is to blame."""

import numpy as np

from underrun.analysis.history import gpus
from underrun.analysis.history.past import Mask, Past, Reading
from underrun.analysis.wording import percent
from underrun.records.history import Remark, Stall

_SHORT_SHARE = 0.25
# Waiting for a core explains a slowdown if it is this much of the time that was added.
_SLOWDOWN_SHARE = 0.5
_MORE_CORES = (
    "Give the job cores of its own, or run fewer threads, workers and other processes beside it."
)


def remark(past: Past) -> Remark | None:
    if (past.utilization or 0) >= gpus.BUSY:
        return None
    throttled = _share(past, past.window, lambda usage: usage.throttled_seconds) or 0.0
    if throttled >= _SHORT_SHARE:
        return Remark(
            f"The job is short of CPU: its cgroup throttled it {percent(throttled)} of the time.",
            "Raise the job's CPU limit, or run fewer threads and workers under it.",
        )
    if (queued := _queued(past, past.window) or 0.0) >= _SHORT_SHARE:
        return Remark(
            f"The job is short of CPU: its main thread was ready to run with no core "
            f"{percent(queued)} of the time.",
            _MORE_CORES,
        )
    return None


def stall(past: Past) -> Stall | None:
    """If that is why the steps slowed down. A node that was as crowded before explains nothing."""
    now, before, said = _queued(past, past.window), _queued(past, past.before), remark(past)
    if not (said and past.usual_s) or now is None or before is None or now <= before:
        return None
    ratio = (now - before) / (1 - before)
    if ratio * past.step_s < _SLOWDOWN_SHARE * (past.step_s - past.usual_s):
        return None
    return Stall("host", round(ratio, 4), said.summary, said.advice)


def _queued(past: Past, steps: Mask) -> float | None:
    """This includes the time for which the cgroup held the thread back."""
    return _share(past, steps, lambda usage: usage.runqueue_seconds)


def _share(past: Past, steps: Mask, counter: Reading) -> float | None:
    """Of those steps' time, as far as the daemon's readings reach."""
    at_s, seconds = np.array(past.readings(counter), float).reshape(-1, 2).T
    if len(at_s) < 2:
        return None
    began, ended = (np.clip(t[steps], at_s[0], at_s[-1]) for t in (past.began_s, past.ended_s))
    if (covered_s := (ended - began).sum()) <= 0:
        return None
    counted_s = (np.interp(ended, at_s, seconds) - np.interp(began, at_s, seconds)).sum()
    return float(np.clip(counted_s / covered_s, 0, 1))
