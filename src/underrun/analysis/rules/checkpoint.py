"""The host is saving a checkpoint."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from underrun.analysis import names
from underrun.analysis.evidence.trace import TraceView
from underrun.analysis.intervals import Intervals
from underrun.analysis.phrases import percent, sentences, stalled, waited
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding
from underrun.text import size

# Activation checkpointing is computation, so the word alone is no sign.
SIGN = (
    r"^underrun::checkpoint$|torch/serialization\.py\(\d+\): save$"
    r"|safetensors/torch\.py\(\d+\): save|distributed/checkpoint/state_dict_saver\.py"
    r"|(?i:\b_?(save_(checkpoint|ckpt|pretrained)|(checkpoint|ckpt)[ _]sav(e|ing))\b)"
)
# The ops of copying a bare storage off the GPU, which is how torch.save reads each tensor.
_STORAGE_COPY = ("empty", "set_", "empty", "set_", "copy_")


def claim(trace: TraceView, unclaimed: Intervals) -> Intervals:
    marked = trace.host.named(SIGN).time
    if len(marked) or not trace.has_gpu:
        return marked
    # The file is written in the pauses around those copies.
    copies = _storage_copies(trace)
    return copies | trace.pauses.where(copies.within(trace.pauses.start, trace.pauses.end) > 0)


def _storage_copies(trace: TraceView) -> Intervals:
    ops, length = trace.aten_ops, len(_STORAGE_COPY)
    if len(ops) < length:
        return Intervals.of()
    matches = [
        sliding_window_view(ops.is_named(f"^aten::{name}$"), length)[:, position]
        for position, name in enumerate(_STORAGE_COPY)
    ]
    first = np.flatnonzero(np.logical_and.reduce(matches))
    start, end = ops.start[first], ops.end[first + length - 1]
    reads_back = trace.gpu.named(names.FROM_GPU).time.within(start, end) > 0
    return Intervals.of(start[reads_back], end[reads_back])


def measure_trace(trace: TraceView, time: Intervals) -> Finding:
    copies = trace.gpu.named(names.FROM_GPU)
    copies = copies[time.within(copies.start, copies.end) > 0]
    return found(copied_bytes=np.nansum(copies.amount), copy_ratio=copies.time.total / time.total)


def describe(finding: Finding) -> str:
    if finding.source == "history":
        return stalled(finding, "Saving checkpoints")
    m = finding.measurements
    return sentences(
        f"{waited(finding)} while the host saved a checkpoint.",
        m["copied_bytes"]
        and f"Copying {size(m['copied_bytes'])} off the GPU is {percent(m['copy_ratio'])} of that; "
        "the rest is serializing and writing.",
    )


RULE = Rule(
    describe,
    sign=SIGN,
    claim=claim,
    measure_trace=measure_trace,
    column="checkpoint",
    measure_history=lambda history: found(site=history.site("checkpoint")),
)
