"""A remark: the GPU is at most half busy and at most half full, as a small batch leaves it."""

from underrun.analysis.evidence.history import RecordingView
from underrun.analysis.phrases import percent
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding

HELPS = ("launch", "sync", "host", "communication", "healthy", "inconclusive")
"""The verdicts beside which it is worth making. A larger batch takes longer to load, too."""
_HALF = 0.5


def find(history: RecordingView) -> Finding | None:
    own = [gpu for gpu in history.context.gpus if gpu.uuid in history.process.gpus]
    total = min((gpu.memory_total_bytes or 0 for gpu in own), default=0)
    peak = max((point.memory_used_bytes or 0 for point in history.gpu_points), default=0)
    busy = history.utilization
    if not (history.steps and total and peak) or busy is None:
        return None
    # The steps may keep the GPU busy, and only evaluation leave it idle.
    if busy > _HALF * (1 - history.evaluation_ratio) or peak > _HALF * total:
        return None
    return found(utilization_ratio=busy, memory_ratio=peak / total)


def describe(finding: Finding) -> str:
    busy, full = (percent(finding.measurements[k]) for k in ("utilization_ratio", "memory_ratio"))
    return f"The GPU is {busy} busy, and its memory at most {full} full."


RULE = Rule(describe, find=find)
