"""From an account to a verdict. These are pure functions of records, for any caller to combine."""

import re
from collections.abc import Mapping, Sequence

from underrun.analysis.wording import percent, sentences, took
from underrun.records.analysis import Finding, Gpu, Part, TraceAnalysis
from underrun.records.captures import Cause, Verdict

# A job is healthy unless one cause takes this share of the time, or all of them together that one.
MAIN_SHARE = 0.15
_TOTAL_SHARE = 0.25
_LESSER_SHARE = 0.05
_FLOAT32_MATMUL = re.compile(r"(?<![a-z])sgemm|gemm_f32f32_f32f32|Cijk_\w+?_S_?B_")
_NO_GPU = "The trace has no GPU work, so this is judged on the training thread's time."
_HOST_ONLY = "The GPU's work was not recorded, so this is judged on the training thread's time."


def main_cause(breakdown_us: Mapping[Part, float]) -> Cause:
    window_us = sum(breakdown_us.values())
    if window_us <= 0:
        return "inconclusive"
    lost = {part: us / window_us for part, us in breakdown_us.items() if part != "compute"}
    worst = max(lost, key=lost.__getitem__, default=None)
    if worst is None or (lost[worst] < MAIN_SHARE and sum(lost.values()) < _TOTAL_SHARE):
        return "healthy"
    return worst


def from_finding(finding: Finding, others: Sequence[Finding] = ()) -> Verdict:
    """The verdict that names this finding as the main cause, and the larger of the others."""
    return Verdict(
        finding.cause,
        sentences(
            finding.summary,
            _gain(finding.max_speedup) if finding.max_speedup else None,
            _lesser([other for other in others if other is not finding]),
        ),
        finding.advice,
        location=finding.location,
    )


def judge(analysis: TraceAnalysis) -> Verdict:
    """The verdict that an analysis's breakdown and findings support. Its own is ignored."""
    cause = main_cause(analysis.breakdown_us)
    main = next((finding for finding in analysis.findings if finding.cause == cause), None)
    if main:
        verdict = from_finding(main, analysis.findings)
    elif cause == "healthy":
        verdict = _healthy(analysis)
    else:
        return Verdict(cause, "The trace spans no time.", "Profile a few whole steps.")
    summary = sentences(verdict.summary, basis(analysis))
    return Verdict(cause, summary, verdict.advice, location=verdict.location)


def basis(analysis: TraceAnalysis) -> str | None:
    """What a verdict rests on, where that is not the GPU's time."""
    return None if analysis.gpu else _HOST_ONLY if analysis.host_only else _NO_GPU


def _healthy(analysis: TraceAnalysis) -> Verdict:
    share = percent(analysis.breakdown_us["compute"] / analysis.window_us)
    pace = f", at {took(analysis.step_us)} a step" if analysis.step_us else ""
    worker = "GPU" if analysis.gpu else "training thread"
    largest = analysis.findings[0] if analysis.findings else None
    return Verdict(
        "healthy",
        sentences(f"The {worker} computed {share} of the time{pace}.", _lesser(analysis.findings)),
        sentences(
            f"Nothing keeps the {worker} waiting for long.",
            _faster_kernels(analysis.gpu) if analysis.gpu else None,
            f"For the {percent(largest.ratio)} lost to {largest.cause}: {largest.advice}"
            if largest and largest.ratio >= 2 * _LESSER_SHARE
            else None,
        ),
    )


def _faster_kernels(gpu: Gpu) -> str:
    float32 = sum(k.time_us for k in gpu.top_kernels if _FLOAT32_MATMUL.search(k.name))
    if float32 > gpu.busy_us / 4:
        return (
            f"Matrix products in float32 are {percent(min(float32 / gpu.busy_us, 1))} of its work: "
            'try torch.autocast with bfloat16, or torch.set_float32_matmul_precision("high").'
        )
    if gpu.time_by_kind_us.get("other", 0) > gpu.busy_us / 2:
        return "Most of its work is not matrix products: torch.compile may fuse those kernels."
    return "To go faster, compare step time and not utilization, and start from the top kernels."


def _gain(speedup: float) -> str:
    if speedup < 2:
        return f"Without it the job would run at most {percent(speedup - 1)} faster."
    return f"Without it the job would run at most {speedup:,.{int(speedup < 10)}f} times as fast."


def _lesser(findings: Sequence[Finding]) -> str | None:
    shares = [f"{f.cause} {percent(f.ratio)}" for f in findings if f.ratio >= _LESSER_SHARE]
    return f"Lesser causes: {', '.join(shares)}." if shares else None
