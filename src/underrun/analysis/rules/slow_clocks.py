"""A remark: heat or power held the GPU's clocks down."""

from collections.abc import Sequence

from underrun.analysis.evidence.history import BUSY, RecordingView
from underrun.analysis.phrases import percent
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding
from underrun.records.recording import GpuPoint

_SLOWED_SHARE = 0.2


def find(history: RecordingView) -> Finding | None:
    window = [point for point in history.gpu_points if history.in_window(point.at)]
    shares = {reason: _share(window, reason) for reason in ("thermal", "hardware", "power")}
    # A GPU that is merely busy runs at its power cap. That is news only if steps slowed with it.
    if (history.utilization or 0) >= BUSY:
        before = _share([p for p in history.gpu_points if not history.in_window(p.at)], "power")
        if not history.usual_s or shares["power"] < before + _SLOWED_SHARE:
            del shares["power"]
    slowed = {reason: round(share, 4) for reason, share in shares.items() if share >= _SLOWED_SHARE}
    return found(slowed_ratios=slowed) if slowed else None


def _share(points: Sequence[GpuPoint], reason: str) -> float:
    known = [point.slowed_by for point in points if point.slowed_by is not None]
    return sum(reason in reasons for reasons in known) / (len(known) or 1)


def describe(finding: Finding) -> str:
    return " ".join(
        f"A {reason} slowdown held the GPU's clocks down {percent(share)} of the time."
        for reason, share in finding.measurements["slowed_ratios"].items()
    )


RULE = Rule(describe, find=find)
