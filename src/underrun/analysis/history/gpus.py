"""What NVML's readings add to any verdict: held-down clocks, and room for a larger batch."""

from collections.abc import Sequence

from msgspec.structs import replace

from underrun.analysis.history.past import Past
from underrun.analysis.wording import percent, sentences
from underrun.records.captures import Verdict
from underrun.records.history import Remark
from underrun.records.recording import GpuPoint

BUSY = 0.8
"""Utilization from which a GPU counts as kept fed."""
# Utilization and peak memory both at or under this mark a batch that is too small.
_HALF_EMPTY = 0.5
_SLOWED_SHARE = 0.2
_SLOWDOWNS = {
    "thermal": "Have the node's cooling checked, or move the job to another GPU.",
    "hardware": "Have the node's power supply and cooling checked.",
    "power": "Compare the power limit with its default: `nvidia-smi -q -d POWER`.",
}
_LARGER_BATCH = (
    "There is room for a larger batch, which spreads each step's fixed costs over more work."
)
_BATCH_HELPS = ("launch", "sync", "host", "input", "communication", "healthy", "inconclusive")


def remarks(past: Past) -> tuple[Remark, ...]:
    return tuple(filter(None, (*(_slowdown(past, kind) for kind in _SLOWDOWNS), _batch(past))))


def add(verdict: Verdict, remarks: Sequence[Remark]) -> Verdict:
    """Each kind of remark is made once, and only where it would help."""
    for remark in remarks:
        helps = remark.advice != _LARGER_BATCH or verdict.cause in _BATCH_HELPS
        if helps and remark.advice not in verdict.advice:
            summary = sentences(verdict.summary, remark.summary)
            verdict = replace(
                verdict, summary=summary, advice=sentences(verdict.advice, remark.advice)
            )
    return verdict


def _slowdown(past: Past, kind: str) -> Remark | None:
    share = _share([m for m in past.gpu_points if past.in_window(m.at)], kind)
    if share < _SLOWED_SHARE:
        return None
    # A GPU that is merely busy runs at its power cap. That is news only if steps slowed with it.
    if kind == "power" and (past.utilization or 0) >= BUSY:
        before = _share([m for m in past.gpu_points if not past.in_window(m.at)], kind)
        if not past.usual_s or share < before + _SLOWED_SHARE:
            return None
    summary = f"A {kind} slowdown held the GPU's clocks down {percent(share)} of the time."
    return Remark(summary, _SLOWDOWNS[kind])


def _share(points: Sequence[GpuPoint], kind: str) -> float:
    known = [point.slowed_by for point in points if point.slowed_by is not None]
    return sum(kind in reasons for reasons in known) / (len(known) or 1)


def _batch(past: Past) -> Remark | None:
    own = [gpu for gpu in past.context.gpus if gpu.uuid in past.process.gpus]
    total = min((gpu.memory_total_bytes or 0 for gpu in own), default=0)
    peak = max((point.memory_used_bytes or 0 for point in past.gpu_points), default=0)
    busy = past.utilization
    if not (total and peak) or busy is None or max(busy, peak / total) > _HALF_EMPTY:
        return None
    return Remark(
        f"The GPU is {percent(busy)} busy, and its memory at most {percent(peak / total)} full.",
        _LARGER_BATCH,
    )
