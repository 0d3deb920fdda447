"""First-use costs: allocator growth, lazy loading and autotuning."""

import numpy as np

from underrun.analysis import names
from underrun.analysis.events import Events, Kind
from underrun.analysis.evidence.steps import find_steps
from underrun.analysis.evidence.trace import PAUSE_US, TraceView, enclosing
from underrun.analysis.intervals import Intervals
from underrun.analysis.phrases import quoted, sentences, took, waited
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding

_ALLOCATION = r"^(cuda|cu|hip)(Malloc|Free|Host(Alloc|Malloc|Free)|Mem(Alloc|Free|Create|Map))"
SIGN = (
    rf"{_ALLOCATION}|^(cu|hip)(Module|Library)Load|^(cuda|cu|hip)GraphInstantiate"
    r"|(Module|Function) Loading$|torch/cuda/__init__\.py\(\d+\): _lazy_init$"
    r"|triton/runtime/autotuner\.py\(\d+\): _bench$"
)
# An op's first call is a first-use cost if it is this long, and this much longer than any other.
_SLOW_FIRST_US = 10_000
_SLOW_FIRST_FACTOR = 10


def claim(trace: TraceView, unclaimed: Intervals) -> Intervals:
    calls = _slow_calls(trace)
    # The op around such a call goes on setting up: cuDNN and cuBLAS load and tune themselves.
    setup = enclosing(trace.aten_ops, calls[calls.duration > PAUSE_US]).time & trace.pauses
    return calls.time | setup | _slow_firsts(trace).time


def _slow_calls(trace: TraceView) -> Events:
    """Calls that take microseconds once warm. Those that wait for the GPU are not among them."""
    host = trace.host
    waits = host.is_named(f"{names.SYNC_CALL}|{names.COPY_CALL}|{names.GRAPH_LAUNCH}")
    slow = host.is_kind(Kind.CALL) & ~waits & (host.duration > PAUSE_US)
    return host[slow | host.is_named(SIGN)]


def _slow_firsts(trace: TraceView) -> Events:
    ops = trace.aten_ops[~trace.aten_ops.is_named(r"^aten::(to|item|copy_|_to_copy)$")]
    first = np.zeros(len(ops), bool)
    first[np.unique(ops.name, return_index=True)[1]] = True
    longest_later = np.zeros(len(ops.names))
    np.maximum.at(longest_later, ops.name[~first], ops.duration[~first])
    later = longest_later[ops.name]
    slow = ops.duration > np.maximum(_SLOW_FIRST_US, _SLOW_FIRST_FACTOR * later)
    return ops[first & slow & (later > 0)]


def measure_trace(trace: TraceView, time: Intervals) -> Finding:
    calls = _slow_calls(trace)
    if not (held := time.within(calls.start, calls.end)).any():
        calls = _slow_firsts(trace)
        held = time.within(calls.start, calls.end)
    late = time & Intervals.of([(trace.start + trace.end) / 2], [trace.end])
    recurs = find_steps(trace).worth(time) >= 2 and 0.2 < late.total / time.total < 0.8
    allocates = held[calls.is_named(_ALLOCATION)].sum() > held.sum() / 2
    worst = calls.heaviest(held)
    variant = "allocator" if recurs and allocates else "first_use"
    return found(variant, place=worst, largest_us=worst and calls.by_name(held).max())


def describe(finding: Finding) -> str:
    largest_us = finding.measurements.get("largest_us")
    return sentences(
        f"{waited(finding)} for first-use costs: allocating memory, loading code or autotuning.",
        largest_us and f"The largest is {quoted(finding.place or '')}, at {took(largest_us)}.",
    )


def next_step(finding: Finding) -> str | None:
    if finding.variant == "allocator":
        return None
    return (
        "Otherwise it passes by itself: profile again after a few steps, with the `wait` and "
        "`warmup` of `torch.profiler.schedule`."
    )


RULE = Rule(describe, next_step, SIGN, claim, measure_trace)
