"""First-use costs: allocator growth, lazy loading and autotuning."""

import numpy as np

from underrun.analysis import names
from underrun.analysis.causes.base import Charge, Explanation
from underrun.analysis.events import Events, Kind
from underrun.analysis.intervals import Intervals
from underrun.analysis.scene import PAUSE_US, Scene, enclosing
from underrun.analysis.wording import quoted, sentences, took

_ALLOCATION = r"^(cuda|cu|hip)(Malloc|Free|Host(Alloc|Malloc|Free)|Mem(Alloc|Free|Create|Map))"
SIGN = (
    rf"{_ALLOCATION}|^(cu|hip)(Module|Library)Load|^(cuda|cu|hip)GraphInstantiate"
    r"|(Module|Function) Loading$|torch/cuda/__init__\.py\(\d+\): _lazy_init$"
    r"|triton/runtime/autotuner\.py\(\d+\): _bench$"
)
# An op's first call is a first-use cost if it is this long, and this much longer than any other.
_SLOW_FIRST_US = 10_000
_SLOW_FIRST_FACTOR = 10


def claim(scene: Scene, unclaimed: Intervals) -> Intervals:
    calls = _slow_calls(scene)
    # The op around such a call goes on setting up: cuDNN and cuBLAS load and tune themselves.
    setup = enclosing(scene.aten_ops, calls[calls.duration > PAUSE_US]).time & scene.pauses
    return calls.time | setup | _slow_firsts(scene).time


def _slow_calls(scene: Scene) -> Events:
    """Calls that take microseconds once warm. Those that wait for the GPU are not among them."""
    host = scene.host
    waits = host.is_named(f"{names.SYNC_CALL}|{names.COPY_CALL}|{names.GRAPH_LAUNCH}")
    slow = host.is_kind(Kind.CALL) & ~waits & (host.duration > PAUSE_US)
    return host[slow | host.is_named(SIGN)]


def _slow_firsts(scene: Scene) -> Events:
    ops = scene.aten_ops[~scene.aten_ops.is_named(r"^aten::(to|item|copy_|_to_copy)$")]
    first = np.zeros(len(ops), bool)
    first[np.unique(ops.name, return_index=True)[1]] = True
    longest_later = np.zeros(len(ops.names))
    np.maximum.at(longest_later, ops.name[~first], ops.duration[~first])
    later = longest_later[ops.name]
    slow = ops.duration > np.maximum(_SLOW_FIRST_US, _SLOW_FIRST_FACTOR * later)
    return ops[first & slow & (later > 0)]


def explain(scene: Scene, charge: Charge) -> Explanation:
    calls = _slow_calls(scene)
    if not (held := charge.time.within(calls.start, calls.end)).any():
        calls = _slow_firsts(scene)
        held = charge.time.within(calls.start, calls.end)
    worst = calls.heaviest(held)
    summary = sentences(
        f"{charge.waited} for first-use costs: allocating memory, loading code or autotuning.",
        worst and f"The largest is {quoted(worst)}, at {took(calls.by_name(held).max())}.",
    )
    allocations = calls.is_named(_ALLOCATION)
    if charge.steps >= 2 and _is_spread(scene, charge) and held[allocations].sum() > held.sum() / 2:
        return Explanation(
            summary,
            "The allocator goes to the driver in step after step. Take `torch.cuda.empty_cache()` "
            "out of the loop. If shapes vary or memory is nearly full, set "
            "`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.",
            worst,
        )
    return Explanation(
        summary,
        "This passes by itself: profile again after a few steps, with the `wait` and `warmup` of "
        "`torch.profiler.schedule`. If it comes back with each new input shape, pad to fixed "
        "shapes or turn off `torch.backends.cudnn.benchmark`.",
        worst,
    )


def _is_spread(scene: Scene, charge: Charge) -> bool:
    """Whether the second half of the window has its part of the time, too."""
    late = charge.time & Intervals.of([(scene.start + scene.end) / 2], [scene.end])
    return 0.2 < late.total / charge.time.total < 0.8
