"""First-use costs: allocator growth, lazy loading, autotuning, planning and capturing graphs."""

import numpy as np

from underrun.analysis import names
from underrun.analysis.events import Events, Kind
from underrun.analysis.evidence.steps import find_steps
from underrun.analysis.evidence.trace import PAUSE_US, TraceView, enclosing
from underrun.analysis.intervals import Intervals, count_within
from underrun.analysis.phrases import quoted, sentences, took, waited
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding
from underrun.text import counted

_ALLOCATION = r"^(cuda|cu|hip)(Malloc|Free|Host(Alloc|Malloc|Free)|Mem(Alloc|Free|Create|Map))"
SIGN = (
    rf"{_ALLOCATION}|^(cu|hip)(Module|Library)Load|^(cuda|cu|hip)GraphInstantiate"
    r"|(Module|Function) Loading$|torch/cuda/__init__\.py\(\d+\): _lazy_init$"
    r"|triton/runtime/autotuner\.py\(\d+\): _bench$"
)
# An op's first call is a first-use cost if it is this long, and this much longer than any other.
_SLOW_FIRST_US = 10_000
_SLOW_FIRST_FACTOR = 10
# cuDNN, cuBLAS and cuFFT make a plan for each new shape, which takes the host at least this long.
_PLANNED = r"conv|cudnn|miopen|attention|fft|^aten::(linear|matmul|einsum|b?mm|addmm|baddbmm)$"
_PLAN_US = 3000
_TRANSFERS = r"^aten::(to|item|copy_|_to_copy)$"


def claim(trace: TraceView, unclaimed: Intervals) -> Intervals:
    calls = _slow_calls(trace)
    # The op around such a call goes on setting up: cuDNN and cuBLAS load and tune themselves.
    setup = enclosing(trace.aten_ops, calls[calls.duration > PAUSE_US]).time & trace.pauses
    setup |= _setups(trace).time & trace.pauses
    return calls.time | setup | _slow_firsts(trace).time | trace.graph_captures


def _slow_calls(trace: TraceView) -> Events:
    """Calls that take microseconds once warm. Those that wait for the GPU are not among them."""
    host = trace.host
    waits = host.is_named(f"{names.SYNC_CALL}|{names.COPY_CALL}|{names.GRAPH_LAUNCH}")
    slow = host.is_kind(Kind.CALL) & ~waits & (host.duration > PAUSE_US)
    return host[slow | host.is_named(SIGN)]


def _slow_firsts(trace: TraceView) -> Events:
    ops = trace.aten_ops[~trace.aten_ops.is_named(_TRANSFERS)]
    first = np.zeros(len(ops), bool)
    first[np.unique(ops.name, return_index=True)[1]] = True
    longest_later = np.zeros(len(ops.names))
    np.maximum.at(longest_later, ops.name[~first], ops.duration[~first])
    later = longest_later[ops.name]
    slow = ops.duration > np.maximum(_SLOW_FIRST_US, _SLOW_FIRST_FACTOR * later)
    return ops[first & slow & (later > 0)]


def _setups(trace: TraceView) -> Events:
    """Ops that run on the GPU, and yet kept the host for long: it was loading or planning them."""
    ops = trace.aten_ops[~trace.aten_ops.is_named(_TRANSFERS)]
    ops = ops[count_within(trace.kernel_launches.start, ops.start, ops.end) > 0]
    paused = trace.pauses.within(ops.start, ops.end)
    quickest = np.full(len(ops.names), np.inf)
    np.minimum.at(quickest, ops.name, paused)
    # Any other op that is slow each time does a part of its work on the CPU.
    usual = np.where(ops.by_name() > 1, quickest, 0)[ops.name]
    unusual = paused > np.maximum(_SLOW_FIRST_US, _SLOW_FIRST_FACTOR * usual)
    return ops[unusual | (ops.is_named(_PLANNED) & (paused > _PLAN_US))]


def measure_trace(trace: TraceView, time: Intervals) -> Finding:
    steps, captures = find_steps(trace), trace.graph_captures & time

    def later_steps(part: Intervals) -> int:
        """How many steps it comes back in, after the first."""
        return int(np.count_nonzero(part.within(steps.host_start, steps.host_end)[1:]))

    if captures.total > time.total / 2:
        variant = "new_shapes" if later_steps(captures) > 1 else "graph_capture"
        return found(variant, captures=len(trace.graph_captures))
    calls, setups = _slow_calls(trace), _setups(trace)
    held = time.within(calls.start, calls.end)
    late = time & Intervals.of([(trace.start + trace.end) / 2], [trace.end])
    recurs = steps.worth(time) >= 2 and 0.2 < late.total / time.total < 0.8
    allocates = held[calls.is_named(_ALLOCATION)].sum() > held.sum() / 2
    planning = (setups.named(_PLANNED).time & time) - calls.named(_ALLOCATION).time
    variant = "allocator" if recurs and allocates else "first_use"
    if planning.within(steps.host_end[:1], steps.host_end[-1:]).sum() > time.total / 2:
        variant = "new_shapes" if later_steps(planning) > 1 else "new_shape"
    # The op says more than a call that is only a small part of it.
    for ops in (setups, _slow_firsts(trace)):
        if (in_ops := time.within(ops.start, ops.end)).sum() > 2 * held.sum():
            calls, held = ops, in_ops
    worst = calls.heaviest(held)
    return found(variant, place=worst, largest_us=worst and calls.by_name(held).max())


def describe(finding: Finding) -> str:
    m = finding.measurements
    if "captures" in m:
        return f"{waited(finding)} while the host captured {counted(m['captures'], 'CUDA graph')}."
    why = "for first-use costs: allocating memory, loading code or autotuning"
    if finding.variant in ("new_shape", "new_shapes"):
        why = "while the host prepared an op anew, as libraries do for each new input shape"
    return sentences(
        f"{waited(finding)} {why}.",
        m.get("largest_us")
        and f"The largest is {quoted(finding.place or '')}, at {took(m['largest_us'])}.",
    )


def next_step(finding: Finding) -> str | None:
    if finding.variant == "graph_capture":
        return "A graph is captured once. Profile later steps, which replay it."
    if finding.variant != "first_use":
        return None
    return (
        "Otherwise it passes by itself: profile again after a few steps, with the `wait` and "
        "`warmup` of `torch.profiler.schedule`."
    )


RULE = Rule(describe, next_step, SIGN, claim, measure_trace)
