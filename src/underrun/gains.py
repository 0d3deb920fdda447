"""Turns lost time into speedups. Reports need this too, for verdicts that were stored with none."""

from underrun.records.analysis import Analysis, JobAnalysis
from underrun.records.causes import Cause, about
from underrun.records.findings import Finding


def speedup(saved_ratio: float | None) -> float | None:
    """How many times as fast a job runs without that share of its time."""
    return round(1 / (1 - saved_ratio), 2) if saved_ratio and 0 < saved_ratio < 1 else None


def passes_by_itself(finding: Finding) -> bool:
    """Whether it is a cost of the job's start, so that there is nothing to gain."""
    return finding.cause == "warmup" and finding.variant not in ("allocator", "new_shapes")


def max_speedup(analysis: Analysis, cause: Cause, rank: int | None) -> float | None:
    """The most that removing a verdict's cause could gain."""
    if not (about(cause).is_fault and about(cause).meaning):  # It takes no share of the time.
        return None
    traced = [f for process in analysis.ranks for f in process.findings if f.cause == cause]
    if traced and all(map(passes_by_itself, traced)):
        return None
    stalled = [
        stall.ratio
        for process in analysis.ranks
        if process.history and process.history.decides and rank in (None, process.rank)
        for stall in process.history.stalls
        if cause in (stall.cause, "straggler")
    ]
    if analysis.history_decides and any(stalled):
        return speedup(max(stalled))
    lost, total = analysis.breakdown_us.get(cause, 0), sum(analysis.breakdown_us.values())
    for lag in analysis.lags if isinstance(analysis, JobAnalysis) else ():
        # The mean over ranks would understate this: the straggler itself never waits.
        if cause == "straggler" and lag.rank == rank:
            lost, total = lag.late_us, lag.step_us
    return speedup(lost / total) if total - lost >= 1 else None
