"""Combines the records of a job's ranks into one analysis. It reads no trace and no clock."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from underrun import gains
from underrun.analysis import wording
from underrun.analysis.decide import job, straggler
from underrun.analysis.phrases import took
from underrun.records.analysis import JobAnalysis, TraceAnalysis, traced
from underrun.records.captures import CapturedNode

MAX_TIMELINES = 8


def combine(analyses: Sequence[TraceAnalysis], nodes: Sequence[CapturedNode] = ()) -> JobAnalysis:
    """The ranks may come from any `nodes`, with or without timelines."""
    ranks = sorted(analyses, key=lambda a: (a.rank is None, a.rank or 0, a.file))
    judged = straggler.with_real_waits(ranks)
    traces = traced(judged) or judged
    steps, late = len(straggler.common_steps(traces)[0]), straggler.find(traces)
    decision = job.decide(judged, late, nodes)
    parts = job.mean(job.account(rank, late) for rank in traces)
    drawn = sorted(ranks, key=lambda a: not (late and a is late.decision.process))[:MAX_TIMELINES]
    analysis = JobAnalysis(
        verdict=wording.job_verdict(decision, nodes),
        ranks=tuple(a if any(a is d for d in drawn) else replace(a, timeline=None) for a in ranks),
        warnings=tuple(_warnings(judged, steps)),
        breakdown_us=dict(sorted(parts.items(), key=lambda item: (item[0] != "compute", -item[1]))),
        common_steps=steps,
        lags=tuple(straggler.lags(traces)),
        history_decides=decision.by_history,
    )
    if job.are_side_by_side(ranks):
        trial = foremost_trial(ranks)
        return replace(analysis, verdict=trial.verdict, warnings=trial.warnings)
    bound = gains.max_speedup(analysis, analysis.verdict.cause, analysis.verdict.rank)
    return replace(analysis, verdict=replace(analysis.verdict, max_speedup=bound))


def foremost_trial(trials: Sequence[TraceAnalysis]) -> TraceAnalysis:
    """For one capture of several trials, as an alert takes. The others' verdicts are warnings."""
    worst = job.worst_trial(trials)
    notes = [
        f"{_process(trial)} is no rank of it, and has its own verdict, {trial.verdict.cause}: "
        f"{trial.verdict.summary}"
        for trial in trials
        if trial is not worst
    ]
    summary = f"{_process(worst)}, one of {len(trials)} side by side: {worst.verdict.summary}"
    verdict = replace(worst.verdict, summary=summary)
    return replace(worst, verdict=verdict, warnings=(*worst.warnings, *notes))


def _process(trial: TraceAnalysis) -> str:
    return f"Process {trial.history.pid}" if trial.history else trial.file


def _warnings(ranks: Sequence[TraceAnalysis], steps: int) -> Iterator[str]:
    if wait_us := max(analysis.peer_wait_us for analysis in ranks):
        yield (
            f"The ranks' recordings seem to start up to {took(wait_us)} apart. The first "
            "collective's wait for the last of them was left out."
        )
    if cut := next((a for a in ranks if a.cut_short and a.rank is None), None):
        yield f"{cut.file} is cut short and lacks its rank, so no straggler was looked for."
    elif len({analysis.rank for analysis in ranks} - {None}) < len(ranks):
        yield "The traces are not each of a different rank, so no straggler was looked for."
    else:
        if not steps and len(ranks) > 1 and not all(analysis.history for analysis in ranks):
            yield "The ranks have no step in common, so no straggler was looked for."
        if (world := max(analysis.world_size or 0 for analysis in ranks)) > len(ranks):
            yield f"Only {len(ranks)} of {world} ranks are here: another may be the late one."
