"""Charges the window's steps to the causes that the flight recorder can tell."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from underrun.analysis.history import host, input, timed
from underrun.analysis.history.past import Past
from underrun.analysis.intervals import Floats
from underrun.analysis.verdict import MAIN_SHARE
from underrun.analysis.wording import percent, sentences
from underrun.records.causes import Cause
from underrun.records.history import Stall
from underrun.text import counted, duration

_MENTION_SHARE = 0.02
# A cause explains a slowdown if it is this much of the time that was added.
_SLOWDOWN_SHARE = 1 / 3
_HIT_SHARE = 0.25
_MOST_ONE_OFFS = 4
_WHAT: dict[Cause, str] = {
    "input": "Waiting for batches",
    "gc": "Python's garbage collector",
    "checkpoint": "Saving checkpoints",
    "compile": "Compilation",
    "host": "Host code",
}


class Stalls(NamedTuple):
    found: tuple[Stall, ...]
    """The one that grew comes first, or else the largest."""
    grew: bool
    """Whether the first explains why the job slowed down."""
    spent: dict[Cause, Floats]
    """In each step, by cause."""

    @property
    def main(self) -> Stall | None:
        return self.found[0] if self.found and self.found[0].ratio >= MAIN_SHARE else None


def find(past: Past, traced: bool) -> Stalls:
    if not past.steps:
        return Stalls((), False, past.spent)
    spent = dict(past.spent)
    explanations = {cause: timed.EXPLAIN.get(cause, input.explain) for cause in spent}
    if blamed := host.find(past, traced):
        charged: Cause = "checkpoint" if blamed.is_saving(past) else "host"
        timed_s = spent.get(charged, np.zeros_like(blamed.spent))
        spent[charged] = timed_s + blamed.spent
        if blamed.spent[past.window].sum() >= timed_s[past.window].sum():
            explanations[charged] = blamed.explain
    found, added_s = [], {}
    for cause, all_times in spent.items():
        # In a trigger's window, even one stall is what set it off.
        times = all_times if past.context.window_s else _recurring(past, all_times)
        if (ratio := _ratio(past, cause, times)) >= _MENTION_SHARE:
            detail, advice, location = explanations[cause](past)
            summary = sentences(_measure(past, cause, times, ratio), detail)
            found.append(Stall(cause, round(ratio, 4), summary, advice, location))
            if past.usual_s and ratio >= MAIN_SHARE:
                added_s[cause] = ratio * past.step_s - float(times[past.before].mean())
    least_s = _SLOWDOWN_SHARE * (past.step_s - (past.usual_s or 0))
    grown = {cause: seconds for cause, seconds in added_s.items() if seconds >= least_s}
    found.sort(key=lambda stall: (-grown.get(stall.cause, 0), -stall.ratio))
    return Stalls(tuple(found), bool(grown), spent)


def _ratio(past: Past, cause: Cause, times: Floats) -> float:
    ratio = float(times[past.window].sum()) / past.window_s
    # The GPU works through its queue while the host is away, and only idle time is lost.
    if past.uses_cuda and past.utilization is not None and (cause == "host" or not past.usual_s):
        return min(ratio, 1 - past.utilization)
    return ratio


def _hits(past: Past, times: Floats) -> NDArray[np.intp]:
    """The steps of the window that hold most of a cause's time, without the noise of the rest."""
    own = times * past.window
    typical_s = (own**2).sum() / (own.sum() or 1)  # The stall that the average second is lost in.
    return np.flatnonzero((own > 0) & (own >= _HIT_SHARE * typical_s))


def _recurring(past: Past, times: Floats) -> Floats:
    """Less what happened once or is over, like the compiling at a job's start."""
    times, last = times.copy(), np.flatnonzero(past.window)[-1]
    for _ in range(_MOST_ONE_OFFS):
        hits = _hits(past, times)
        if len(hits) > 1 and last - hits[-1] <= 2 * np.diff(hits).max():
            return times
        times[hits] = 0
    return np.zeros_like(times)


def _measure(past: Past, cause: Cause, times: Floats, ratio: float) -> str:
    hits, own = _hits(past, times), times[past.window]
    if len(hits) == 1:
        pattern = f"one stall of {duration(own.max())}"
    elif len(hits) and (gap := float(np.median(np.diff(hits)))) > 1:
        pattern = (
            f"{counted(len(hits), 'stall')}, about every {gap:,.0f} steps, "
            f"the longest {duration(own.max())}"
        )
    else:
        pattern = f"{duration(own.mean())} a step"
    return f"{_WHAT[cause]} took {percent(ratio)} of the last {duration(past.window_s)}: {pattern}."
