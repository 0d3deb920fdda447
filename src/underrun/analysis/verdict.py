"""From an account to a verdict. These are pure functions of records, for any caller to combine."""

import re
from collections.abc import Mapping, Sequence

from underrun.analysis import names
from underrun.analysis.wording import percent, quoted, sentences, took
from underrun.records.analysis import Finding, Gpu, Part, TraceAnalysis
from underrun.records.captures import Verdict
from underrun.records.causes import Cause

# A job is healthy unless one cause takes this share of the time, or all of them together that one.
MAIN_SHARE = 0.15
_TOTAL_SHARE = 0.25
_LESSER_SHARE = 0.05
# Profiling slows the host and so widens the gaps between launches. Beside the causes that it leaves
# as they are, those gaps count for less. It widens syncs and waits for peers too.
_LAUNCH_WEIGHT = 0.75
_ALSO_WIDENED = ("sync", "communication", "inconclusive")
_FLOAT32_MATMUL = re.compile(r"(?<![a-z])sgemm|gemm_f32f32_f32f32|Cijk_\w+?_S_?B_")
_NO_GPU = "The trace has no GPU work, so this is judged on the training thread's time."
_HOST_ONLY = "The GPU's work was not recorded, so this is judged on the training thread's time."


def main_cause(breakdown_us: Mapping[Part, float]) -> Cause:
    window_us = sum(breakdown_us.values())
    if window_us <= 0:
        return "inconclusive"
    lost = {part: us / window_us for part, us in breakdown_us.items() if part != "compute"}
    weights = {part: _LAUNCH_WEIGHT * s if part == "launch" else s for part, s in lost.items()}
    if max(weights.values(), default=0) < MAIN_SHARE and sum(lost.values()) < _TOTAL_SHARE:
        return "healthy"
    worst = max(lost, key=lost.__getitem__)
    if worst != "launch":
        return worst
    return max((part for part in lost if part not in _ALSO_WIDENED), key=weights.__getitem__)


def from_finding(finding: Finding, others: Sequence[Finding] = ()) -> Verdict:
    """The verdict that names this finding as the main cause, and the larger of the others."""
    rest = [other for other in others if other.cause != finding.cause]
    widened = any(other.cause == "launch" and other.ratio > finding.ratio for other in rest)
    summary = sentences(
        finding.summary,
        _shares("Other causes" if widened else "Lesser causes", rest),
        "Profiling itself widens the gaps between launches." if widened else None,
    )
    return Verdict(finding.cause, summary, finding.advice, location=finding.location)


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
        sentences(
            f"The {worker} computed {share} of the time{pace}.",
            _shares("Small losses", analysis.findings),
            _harmless_wait(analysis),
        ),
        sentences(
            f"Nothing keeps the {worker} waiting for long.",
            _faster_kernels(analysis.gpu) if analysis.gpu else None,
            f"For the {percent(largest.ratio)} lost to {largest.cause}: {largest.advice}"
            if largest and largest.ratio >= 2 * _LESSER_SHARE
            else None,
        ),
    )


def _harmless_wait(analysis: TraceAnalysis) -> str | None:
    """Line profilers blame the call in which the host waits for a busy GPU."""
    for op in analysis.top_ops:
        blocks = re.search(f"{names.SYNC_CALL}|{names.COPY_CALL}", op.name)
        if blocks and analysis.gpu and op.time_us > analysis.window_us / 2:
            return (
                f"The host's {took(op.time_us)} in {quoted(op.name)} is its wait for that work, "
                "not a cost of its own."
            )
    return None


def _faster_kernels(gpu: Gpu) -> str:
    float32 = sum(k.time_us for k in gpu.top_kernels if _FLOAT32_MATMUL.search(k.name))
    if float32 > gpu.busy_us / 4:
        return (
            f"Matrix products in float32 are {percent(min(float32 / gpu.busy_us, 1))} of its work: "
            'try `torch.autocast` with bfloat16, or `torch.set_float32_matmul_precision("high")`.'
        )
    if gpu.time_by_kind_us.get("other", 0) > gpu.busy_us / 2:
        return "Most of its work is not matrix products: `torch.compile` may fuse those kernels."
    return "To go faster, start from the top kernels, and compare step time, not utilization."


def _shares(title: str, findings: Sequence[Finding]) -> str | None:
    shares = [f"{f.cause} {percent(f.ratio)}" for f in findings if f.ratio >= _LESSER_SHARE]
    return f"{title}: {', '.join(shares)}." if shares else None
