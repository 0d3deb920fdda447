"""The verdict on one process.

A trace sees a few steps in full, and the history sees every step in outline. So the trace decides
between the causes on the GPU, and the history decides about what comes and goes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from underrun.analysis.attribution.history import HistoryAccount
from underrun.analysis.decide import ranking
from underrun.analysis.decide.ranking import LESSER_SHARE, Remedy
from underrun.analysis.evidence.history import BUSY
from underrun.analysis.rules import healthy, small_batch
from underrun.analysis.rules.base import MAIN_SHARE, with_measurements
from underrun.records.analysis import TraceAnalysis
from underrun.records.causes import Cause, about
from underrun.records.findings import Finding

# A stack sample cannot tell these from host code: each is time spent at some line.
_LIKE_HOST_CODE = ("sync", "copy", "launch", "communication", "warmup", "input")
# A cause is rare with less of the time than `LESSER_SHARE`, over this many times the traced steps.
_RARE_STEPS = 10


@dataclass(frozen=True)
class Decision:
    """A process's verdict, as data."""

    main: Finding
    lesser: tuple[Finding, ...]
    remedies: tuple[Remedy, ...]
    by_history: bool = False
    stalls: tuple[Finding, ...] = ()
    """The history's, less any that the trace explains better."""
    remarks: tuple[Finding, ...] = ()


def decide(
    trace: TraceAnalysis, flaws: Sequence[Finding], history: HistoryAccount | None = None
) -> Decision:
    """`trace` may have no steps. `flaws` are those of its recording."""
    main, others = _from_trace(trace, flaws), trace.findings
    if history is None:
        return _decision(main, others)
    stalls = tuple(stall for stall in history.stalls if not _lookalike(stall, main, trace, history))
    if history.conclusive:
        kept = () if history.conclusive.cause == "hang" else stalls
        return _decision(history.conclusive, (), by_history=True, stalls=kept)
    rare = _is_rare(main.cause, trace, history)
    if chosen := _from_stalls(stalls, main.cause, trace, rare):
        others = stalls
    else:
        chosen = _from_doubt(main.cause, trace, history, rare)
        others = tuple(f for f in others if chosen is None or f.cause != main.cause)
    main = chosen or main
    remarks = tuple(remark for remark in history.remarks if _bears_on(remark, main, history))
    return _decision(main, others, chosen is not None, stalls, remarks)


def _decision(
    main: Finding,
    others: Sequence[Finding],
    by_history: bool = False,
    stalls: tuple[Finding, ...] = (),
    remarks: tuple[Finding, ...] = (),
) -> Decision:
    main, remarks = ranking.with_fixes(main), tuple(map(ranking.with_fixes, remarks))
    by_shares = main.time_us or (main.cause == "healthy" and main.source == "trace")
    lesser = tuple(map(ranking.with_fixes, ranking.lesser(others, main))) if by_shares else ()
    worth_fixing = [
        f for f in lesser[:1] if main.cause == "healthy" and f.ratio >= 2 * LESSER_SHARE
    ]
    remedies = ranking.remedies((main, *worth_fixing, *remarks))
    return Decision(main, lesser, remedies, by_history, stalls, remarks)


def _from_trace(trace: TraceAnalysis, flaws: Sequence[Finding] = ()) -> Finding:
    cause = ranking.main_cause(trace.breakdown_us)
    for flaw in flaws:
        if flaw.measurements["spoils"] in ("any", "healthy" if cause == "healthy" else "fault"):
            return replace(with_measurements(flaw, apparent_cause=cause), cause="inconclusive")
    if cause == "healthy":
        return replace(healthy.measure(trace), cause=cause, source="trace")
    return next((f for f in trace.findings if f.cause == cause), Finding("inconclusive"))


def _lookalike(
    stall: Finding, traced: Finding, trace: TraceAnalysis, history: HistoryAccount
) -> bool:
    """Whether it is host code in every step, whose time the trace charges elsewhere."""
    m = stall.measurements
    if stall.cause != "host" or not m.get("in_every_step") or traced.cause not in _LIKE_HOST_CODE:
        return False
    # Without a GPU, a trace takes any pause after a collective for a wait on its handle.
    on_gpu = trace.gpu or trace.host_only or history.window.measurements["uses_cuda"]
    guessed = traced.cause == "communication" and not on_gpu
    if guessed and "usual_step_s" in m and m["waited_elsewhere"]:
        return False
    traced_s = trace.breakdown_us.get("host", 0) / trace.step_count / 1e6
    return bool(traced_s < m["step_s"] * stall.ratio / 2)


def _is_rare(cause: Cause, trace: TraceAnalysis, history: HistoryAccount) -> bool:
    """Whether the trace's cause is a stall that chance put among its steps."""
    if history.window.measurements["window_steps"] < _RARE_STEPS * trace.step_count:
        return False
    hit = sum(s.breakdown_us.get(cause, 0) > MAIN_SHARE * s.duration_us for s in trace.steps)
    return history.timed_ratios.get(cause, 1) < LESSER_SHARE and 2 * hit < len(trace.steps)


def _from_stalls(
    stalls: Sequence[Finding], traced: Cause, trace: TraceAnalysis, rare: bool
) -> Finding | None:
    if not stalls or (stall := stalls[0]).ratio < MAIN_SHARE:
        return None
    # The traced steps stand for the time that the stall leaves.
    traced_ratio = trace.breakdown_us.get(traced, 0) / (trace.window_us or 1)
    outweighed = traced != stall.cause and traced_ratio * (1 - stall.ratio) > stall.ratio
    if outweighed and not (stall.measurements["grew"] or traced == "inconclusive" or rare):
        return None
    missed = trace.breakdown_us.get(stall.cause, 0) < LESSER_SHARE * trace.window_us
    return with_measurements(stall, missed_by_steps=trace.step_count if missed else None)


def _from_doubt(
    traced: Cause, trace: TraceAnalysis, history: HistoryAccount, rare: bool
) -> Finding | None:
    """With no stall to name, where the trace cannot be taken at its word."""
    m = history.window.measurements
    fed = m["uses_cuda"] and m.get("utilization_ratio", 0) > 1 - MAIN_SHARE
    if not trace.step_count or (trace.host_only and (fed or not about(traced).is_fault)):
        return _without_gpu_trace(trace, history.window)
    if not rare:
        return None
    rest = {part: us for part, us in trace.breakdown_us.items() if part != traced}
    main = _from_trace(replace(trace, breakdown_us=rest, window_us=sum(rest.values())))
    if main.cause == "healthy" and trace.host_only:
        return _without_gpu_trace(trace, history.window)
    return with_measurements(main, left_out=traced, window_s=m["window_s"])


def _without_gpu_trace(trace: TraceAnalysis, window: Finding) -> Finding:
    """No trace shows the work, and the history shows no stall."""
    m = window.measurements
    if not m["window_steps"]:
        return replace(window, cause="inconclusive", variant="no_steps")
    if trace.host_only:
        well, variant = m.get("utilization_ratio", 0) >= BUSY, "gpu_unseen"
    else:
        well = "usual_step_s" not in m
        variant = "no_stall" if well else "slower"
    window = with_measurements(window, on_gpu=trace.host_only)
    return replace(window, cause="healthy" if well else "inconclusive", variant=variant, site=None)


def _bears_on(remark: Finding, main: Finding, history: HistoryAccount) -> bool:
    if remark.variant == "cpu_shortage":
        # Where the training thread waits for workers, what counts is whether they have cores.
        starved = main.cause == "input" and history.window.measurements["has_workers"]
        return not starved and main.variant != remark.variant
    return remark.variant != "small_batch" or main.cause in small_batch.HELPS
