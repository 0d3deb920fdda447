"""Collectives are not overlapped with compute."""

import re

import numpy as np

from underrun.analysis import names
from underrun.analysis.causes.base import Charge, Explanation
from underrun.analysis.intervals import Intervals, count_within
from underrun.analysis.scene import CPU_PAUSE_US, Scene
from underrun.analysis.wording import percent, quoted, sentences

_ISSUE = r"^_?c10d(_functional)?::"
_HOST_COLLECTIVE = r"^(gloo|mpi|ucc):"
SIGN = rf"{_ISSUE}|{_HOST_COLLECTIVE}|^nccl:"
# What DistributedDataParallel runs at the end of backward, as each bucket's all-reduce arrives.
_DDP_FINISH = r"reducer::|^aten::as_strided$"
_TRAINING = rf"{names.BACKWARD}|{names.OPTIMIZER_STEP}"
_ADVICE = (
    (
        "gather|scatter",
        "Prefetch the next layer's parameters (`set_modules_to_forward_prefetch`, or FSDP1's "
        "`forward_prefetch`), communicate in bfloat16, and shard only within a node (a 2-D "
        "mesh, or FSDP1's `HYBRID_SHARD`).",
    ),
    (
        "send|recv|to_?all",
        "Balance the work between ranks, and split it into more micro-batches so that exchanges "
        "run beside compute.",
    ),
    (
        "",
        "Communicate less for each sample: use a larger batch, or accumulate gradients under "
        "`no_sync()`. With DistributedDataParallel, also compress gradients "
        "(`bf16_compress_hook`) and tune `bucket_cap_mb`.",
    ),
)
_WITHOUT_BACKWARD = (
    "Spread the model over fewer GPUs, within one node, or use a larger batch. Where the next work "
    "does not need the result, issue the collective with `async_op=True`."
)


def claim(scene: Scene, unclaimed: Intervals) -> Intervals:
    if scene.is_collective.any():
        # Issuing a collective to the GPU is a launch like any other, unless it stalls.
        return scene.collectives | (scene.host.named(SIGN).time & scene.pauses)
    gaps = (scene.window - scene.outer_ops.time).longer_than(CPU_PAUSE_US)
    running = scene.trace.host.named(_HOST_COLLECTIVE).time
    waits = gaps & running if len(running) else _inferred_waits(scene, gaps)
    return scene.host.named(SIGN).time | waits


def _inferred_waits(scene: Scene, gaps: Intervals) -> Intervals:
    """Without its own range, a host collective shows only as a gap where the thread would wait."""
    ops, issued = scene.outer_ops, scene.host.named(_ISSUE)
    if not len(issued) or not len(ops):
        return Intervals.of()
    before = np.searchsorted(ops.end, gaps.start, "right") - 1
    backward = ops.is_named(names.BACKWARD)
    in_pass = backward | ops.is_named(_DDP_FINISH)
    # Number the unbroken runs of such ops, and find the runs that issued a collective.
    run = np.cumsum(~in_pass)
    issues = count_within(issued.start, ops.start, ops.end) > 0
    reducing = np.isin(run, run[issues & backward]) & in_pass
    waits_after = ops.is_named(_ISSUE) | (reducing & (backward | np.r_[in_pass[1:], False]))
    return gaps.where((before >= 0) & waits_after[before])


def explain(scene: Scene, charge: Charge) -> Explanation:
    on_gpu = scene.is_collective.any()
    events = scene.gpu[scene.is_collective] if on_gpu else scene.trace.host.named(_ISSUE)
    if not len(events):
        events = scene.trace.host.named(SIGN)
    held = charge.time.within(events.start, events.end) if on_gpu else None
    name = events.heaviest(held) or events.heaviest() or ""
    count = charge.rate(len(events), "collective")
    hidden = 1 - scene.exposed_collectives.total / (scene.collectives.total or 1)
    summary = sentences(
        f"{charge.waited} for collectives with no compute beside them: {count}, "
        f"mostly {quoted(name.partition('(')[0])}.",
        f"Compute hides {percent(hidden)} of their time." if on_gpu else None,
    )
    transport = (
        "`NCCL_DEBUG=INFO` shows whether NVLink or InfiniBand is in use."
        if on_gpu
        else "These collectives run on the host: for GPU tensors, use the `nccl` backend."
        if scene.has_gpu
        else None
    )
    return Explanation(summary, sentences(_advice(scene, name), transport), name)


def _advice(scene: Scene, name: str) -> str:
    if len(scene.aten_ops) and not scene.host.is_named(_TRAINING).any():
        return _WITHOUT_BACKWARD
    if "Generic" in name:  # RCCL runs every collective in one kernel, so only the op tells which.
        name = scene.host.named(_ISSUE).heaviest() or name
    return next(text for pattern, text in _ADVICE if re.search(pattern, name, re.IGNORECASE))
