"""The host issues small kernels more slowly than the GPU finishes them."""

import numpy as np

from underrun.analysis import names
from underrun.analysis.causes import optimizer
from underrun.analysis.causes.base import Charge, Explanation
from underrun.analysis.events import Kind
from underrun.analysis.intervals import Intervals
from underrun.analysis.scene import TURNAROUND_US, Scene
from underrun.analysis.wording import percent, sentences, took

SIGN = names.LAUNCH
_COMPILED = r"^(Torch-Compiled Region|CompiledFunction)"
_OPTIMIZER_SHARE = 0.2
# A launch's return and its kernel's start are timed by different clocks.
_SLACK_US = 2.5


def turnarounds(scene: Scene) -> Intervals:
    """The short gaps before work that was queued already."""
    gaps = scene.idle.where(scene.idle.lengths < TURNAROUND_US)
    unqueued = gaps.lengths - scene.queued.within(gaps.start, gaps.end)
    return gaps.where(unqueued < np.minimum(gaps.lengths / 2, _SLACK_US))


def claim(scene: Scene, unclaimed: Intervals) -> Intervals:
    """What no other cause explains is the short gaps between one launch and the next."""
    return unclaimed if scene.has_gpu else Intervals.of()


def explain(scene: Scene, charge: Charge) -> Explanation:
    kernels = scene.gpu.of_kind(Kind.KERNEL)
    work = kernels if len(kernels) else scene.gpu
    sizes = (
        f"{charge.rate(len(work), 'kernel')}, with a median of "
        f"{took(float(np.median(work.duration)))}."
    )
    if turnarounds(scene).total > charge.time.total / 2:
        return Explanation(
            f"{charge.waited} between kernels that were queued already: {sizes}",
            "The host keeps up, but the kernels are too small. Use a larger batch, or fuse them "
            "with `torch.compile`.",
        )
    backward = (scene.host.named(names.BACKWARD).time & charge.time).total / charge.time.total
    gaps = np.sort(charge.time.lengths)
    typical = gaps[np.searchsorted(np.cumsum(gaps), gaps.sum() / 2)]
    summary = sentences(
        f"{charge.waited} for the host to issue work: {sizes} Half of the wait is in gaps of "
        f"{took(typical)} or less.",
        f"{percent(backward)} of it is in backward, which runs on the GPU: its CPU time is the "
        "cost of launching."
        if backward > 0.5
        else None,
        charge.location and charge.where,
    )
    return Explanation(
        summary, sentences(optimizer.advice(scene, charge, _OPTIMIZER_SHARE), _advice(scene))
    )


def _advice(scene: Scene) -> str:
    graphed = np.r_[scene.calls.is_named(names.GRAPH_LAUNCH), False][scene.launch_of]
    if graphed.mean() > 0.5:
        return (
            "Most kernels run from CUDA graphs already. Bring the code between the graphs into "
            "them, or use a larger batch."
        )
    if scene.host.is_named(_COMPILED).any():
        return (
            'The model is compiled already: add `mode="reduce-overhead"` to replay it as CUDA '
            "graphs, remove graph breaks (`TORCH_LOGS=graph_breaks`), or use a larger batch."
        )
    return (
        "Use a larger batch, so that each kernel does more. Or launch fewer: "
        '`torch.compile(model, mode="reduce-overhead")` fuses kernels and replays them as CUDA '
        "graphs."
    )
