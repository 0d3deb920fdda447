"""A remark: the job is short of CPU. Every line of it is then slow, so none is to blame."""

import numpy as np

from underrun.analysis.evidence.history import BUSY, Reading, RecordingView
from underrun.analysis.intervals import Mask
from underrun.analysis.phrases import percent
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding

_SHORT_SHARE = 0.25
_MOST = 0.5
# Waiting for a core explains a slowdown if it is this much of the time that was added.
_SLOWDOWN_SHARE = 0.5


def find(history: RecordingView) -> Finding | None:
    if (history.utilization or 0) >= BUSY:
        return None
    throttled = _share(history, history.window, lambda usage: usage.throttled_seconds) or 0.0
    if throttled >= _SHORT_SHARE:
        return found(throttled_ratio=throttled)
    queued = _queued(history, history.window) or 0.0
    return found(queued_ratio=queued) if queued >= _SHORT_SHARE else None


def slowdown_ratio(history: RecordingView) -> float | None:
    """Its share, if that is why steps slowed. A node that was as crowded before explains none."""
    now, before = _queued(history, history.window), _queued(history, history.before)
    if not history.usual_s or now is None or before is None or now <= before:
        return None
    ratio = (now - before) / (1 - before)
    explains = ratio * history.step_s >= _SLOWDOWN_SHARE * (history.step_s - history.usual_s)
    return ratio if explains else None


def no_core_ratio(history: RecordingView) -> float | None:
    return _queued(history, history.window) if find(history) else None


def steady_ratio(history: RecordingView) -> float | None:
    """Its share, if that is most of the time, and more than the job's own code takes."""
    samples = history.samples_in(history.window)
    code_s = sum(s.weight_s for s in samples if s.activity in ("inside", "outside"))
    ratio = no_core_ratio(history) or 0
    return ratio if ratio > max(_MOST, code_s / (history.window_s or 1)) else None


def _queued(history: RecordingView, steps: Mask) -> float | None:
    """This includes the time for which the cgroup held the thread back."""
    return _share(history, steps, lambda usage: usage.runqueue_seconds)


def _share(history: RecordingView, steps: Mask, counter: Reading) -> float | None:
    """Of those steps' time, as far as the daemon's readings reach."""
    at_s, seconds = np.array(history.readings(counter), float).reshape(-1, 2).T
    if len(at_s) < 2:
        return None
    began, ended = np.clip([history.began_s[steps], history.ended_s[steps]], at_s[0], at_s[-1])
    if (covered_s := (ended - began).sum()) <= 0:
        return None
    counted_s = (np.interp(ended, at_s, seconds) - np.interp(began, at_s, seconds)).sum()
    return float(np.clip(counted_s / covered_s, 0, 1))


def describe(finding: Finding) -> str:
    m = finding.measurements
    if "throttled_ratio" in m:
        how = f"its cgroup throttled it {percent(m['throttled_ratio'])}"
    else:
        how = f"its main thread was ready to run with no core {percent(m['queued_ratio'])}"
    return f"The job is short of CPU: {how} of the time."


RULE = Rule(describe, find=find)
