"""The host is saving a checkpoint."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from underrun.analysis import names
from underrun.analysis.causes.base import Charge, Explanation
from underrun.analysis.intervals import Intervals
from underrun.analysis.scene import Scene
from underrun.analysis.wording import percent, sentences
from underrun.text import size

# Activation checkpointing is computation, so the word alone is no sign.
SIGN = (
    r"^underrun::checkpoint$|torch/serialization\.py\(\d+\): save$"
    r"|safetensors/torch\.py\(\d+\): save|distributed/checkpoint/state_dict_saver\.py"
    r"|(?i:\b_?(save_(checkpoint|ckpt|pretrained)|(checkpoint|ckpt)[ _]sav(e|ing))\b)"
)
ADVICE = (
    "Save less often, or in the background with `torch.distributed.checkpoint.async_save`. "
    "Write to a local disk, and upload from another process."
)
# The ops of copying a bare storage off the GPU, which is how torch.save reads each tensor.
_STORAGE_COPY = ("empty", "set_", "empty", "set_", "copy_")


def claim(scene: Scene, unclaimed: Intervals) -> Intervals:
    marked = scene.host.named(SIGN).time
    if len(marked) or not scene.has_gpu:
        return marked
    # The file is written in the pauses around those copies.
    copies = _storage_copies(scene)
    return copies | scene.pauses.where(copies.within(scene.pauses.start, scene.pauses.end) > 0)


def _storage_copies(scene: Scene) -> Intervals:
    ops, length = scene.aten_ops, len(_STORAGE_COPY)
    if len(ops) < length:
        return Intervals.of()
    matches = [
        sliding_window_view(ops.is_named(f"^aten::{name}$"), length)[:, position]
        for position, name in enumerate(_STORAGE_COPY)
    ]
    first = np.flatnonzero(np.logical_and.reduce(matches))
    start, end = ops.start[first], ops.end[first + length - 1]
    reads_back = scene.gpu.named(names.FROM_GPU).time.within(start, end) > 0
    return Intervals.of(start[reads_back], end[reads_back])


def explain(scene: Scene, charge: Charge) -> Explanation:
    copies = scene.gpu.named(names.FROM_GPU)
    copies = copies[charge.time.within(copies.start, copies.end) > 0]
    copied = float(np.nansum(copies.amount))
    summary = sentences(
        f"{charge.waited} while the host saved a checkpoint.",
        f"Copying {size(copied)} off the GPU is {percent(copies.time.total / charge.time.total)} "
        "of that; the rest is serializing and writing."
        if copied
        else None,
        charge.location and charge.where,
    )
    return Explanation(summary, ADVICE)
