"""Finds the rank that the others wait for, from the ranks' records alone.

A collective ends on all ranks together, so the rank that arrives last spends the least time in it.
That needs no common clock: only durations, in the steps that every rank recorded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median_high

from underrun.analysis.verdict import MAIN_SHARE
from underrun.records.analysis import Part, RankLag, Step, TraceAnalysis

# A rank that is late in fewer of the steps than this may have met with chance...
_STEADY_SHARE = 2 / 3
# ...unless it was stalled outright, and for this long in all.
_STALLS = ("input", "host", "gc", "checkpoint", "compile")
_STALL_US = 50_000


@dataclass(frozen=True)
class Straggler:
    analysis: TraceAnalysis
    lag: RankLag
    late_steps: int
    part: Part
    """What it spends more time on than the others do."""
    excess_us: float
    """How much more, in a step."""
    steady: bool
    """Late in most of the steps, rather than stalled in a few."""


def common_steps(ranks: Sequence[TraceAnalysis]) -> list[list[Step]]:
    """For each rank, the steps that all have. None has any unless each is a rank of its own."""
    distinct = {analysis.rank for analysis in ranks} - {None}
    by_number = [{step.number: step for step in analysis.steps} for analysis in ranks]
    shared = set.intersection(*map(set, by_number)) if len(distinct) == len(ranks) > 1 else set()
    return [[steps[number] for number in sorted(shared)] for steps in by_number]


def lags(ranks: Sequence[TraceAnalysis]) -> list[RankLag]:
    steps = common_steps(ranks)
    if not any(step.collective_us for own in steps for step in own):
        return []
    waits = [fmean(step.collective_us or 0 for step in own) for own in steps]
    ordered = sorted(waits)
    middle = (len(waits) - 1) // 2
    return [
        RankLag(
            analysis.rank or 0,
            round(fmean(step.duration_us for step in own), 3),
            round(wait, 3),
            # The upper median of the others, which leaving out a low value moves up by one.
            round(max(ordered[middle + (wait <= ordered[middle])] - wait, 0), 3),
        )
        for analysis, own, wait in zip(ranks, steps, waits, strict=True)
    ]


def find(ranks: Sequence[TraceAnalysis]) -> Straggler | None:
    """The latest rank, if it is late by enough and its own account says why."""
    if not (all_lags := lags(ranks)):
        return None
    index = max(range(len(ranks)), key=lambda i: all_lags[i].late_us)
    lag, others = all_lags[index], common_steps(ranks)
    own = others.pop(index)
    least_us = MAIN_SHARE * median_high(other.step_us for other in all_lags)
    excess = {
        part: _mean(own, part) - median_high(_mean(steps, part) for steps in others)
        for part in ranks[index].breakdown_us
        if part not in ("communication", "inconclusive")
    }
    # A rank whose recording merely began later also waits less, but it does nothing more.
    if not excess or not least_us < lag.late_us <= 2 * sum(excess.values()):
        return None
    part = max(excess, key=excess.__getitem__)
    late_steps = sum(
        median_high(steps[i].collective_us or 0 for steps in others) - (step.collective_us or 0)
        > least_us / 2
        for i, step in enumerate(own)
    )
    steady = late_steps >= max(2, _STEADY_SHARE * len(own))
    stalled = part in _STALLS and excess[part] * len(own) >= _STALL_US
    late = Straggler(ranks[index], lag, late_steps, part, excess[part], steady)
    return late if steady or stalled else None


def _mean(steps: Sequence[Step], part: Part) -> float:
    return fmean(step.breakdown_us.get(part, 0) for step in steps)
