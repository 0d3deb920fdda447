"""Collectives are not overlapped with compute."""

import re

import numpy as np

from underrun.analysis import names
from underrun.analysis.evidence.trace import CPU_PAUSE_US, TraceView
from underrun.analysis.intervals import Intervals, count_within
from underrun.analysis.phrases import percent, quoted, rate, sentences, waited
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding

_ISSUE = r"^_?c10d(_functional)?::"
SIGN = rf"{_ISSUE}|{names.HOST_COLLECTIVE}|^nccl:"
# What DistributedDataParallel runs at the end of backward, as each bucket's all-reduce arrives.
_DDP_FINISH = r"reducer::|^aten::as_strided$"
_VARIANTS = {"sharding": "gather|scatter", "exchange": "send|recv|to_?all", "gradients": ""}


def claim(trace: TraceView, unclaimed: Intervals) -> Intervals:
    if trace.is_collective.any():
        # Issuing a collective to the GPU is a launch like any other, unless it stalls.
        return trace.collectives | (trace.host.named(SIGN).time & trace.pauses)
    gaps = (trace.window - trace.outer_ops.time).longer_than(CPU_PAUSE_US)
    running = trace.all_host.named(names.HOST_COLLECTIVE).time
    waits = gaps & running if len(running) else _inferred_waits(trace, gaps)
    return trace.host.named(SIGN).time | waits


def _inferred_waits(trace: TraceView, gaps: Intervals) -> Intervals:
    """Without its own range, a host collective shows only as a gap where the thread would wait."""
    ops, issued = trace.outer_ops, trace.host.named(_ISSUE)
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


def measure_trace(trace: TraceView, time: Intervals) -> Finding:
    on_gpu = trace.is_collective.any()
    events = trace.gpu[trace.is_collective] if on_gpu else trace.all_host.named(_ISSUE)
    if not len(events):
        events = trace.all_host.named(SIGN)
    held = time.within(events.start, events.end) if on_gpu else None
    name = events.heaviest(held) or events.heaviest() or ""
    exposed = trace.exposed_collectives.total / (trace.collectives.total or 1)
    hidden = 1 - exposed if on_gpu else None
    return found(_variant(trace, name), place=name, count=len(events), hidden_ratio=hidden)


def _variant(trace: TraceView, name: str) -> str:
    if len(trace.aten_ops) and not trace.host.is_named(names.TRAINING).any():
        return "no_backward"
    if "Generic" in name:  # RCCL runs every collective in one kernel, so only the op tells which.
        name = trace.host.named(_ISSUE).heaviest() or name
    return next(v for v, pattern in _VARIANTS.items() if re.search(pattern, name, re.IGNORECASE))


def describe(finding: Finding) -> str:
    hidden, name = finding.measurements.get("hidden_ratio"), finding.place or ""
    return sentences(
        f"{waited(finding)} for collectives with no compute beside them: "
        f"{rate(finding, 'collective')}, mostly {quoted(name.partition('(')[0])}.",
        hidden is not None and f"Compute hides {percent(hidden)} of their time.",
    )


def next_step(finding: Finding) -> str | None:
    if "hidden_ratio" in finding.measurements:
        return "`NCCL_DEBUG=INFO` shows whether NVLink or InfiniBand is in use."
    if finding.measurements["on_gpu"]:
        return "These collectives run on the host: for GPU tensors, use the `nccl` backend."
    return None


RULE = Rule(describe, next_step, SIGN, claim, measure_trace)
