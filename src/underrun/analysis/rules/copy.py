"""Transfers are not overlapped with compute."""

import re

import numpy as np

from underrun.analysis import names
from underrun.analysis.events import Events
from underrun.analysis.evidence import blocking_calls
from underrun.analysis.evidence.trace import TraceView
from underrun.analysis.intervals import Intervals
from underrun.analysis.phrases import quoted, rate, waited
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding
from underrun.text import size

SIGN = rf"{names.COPY_CALL}|^aten::_?pin_memory$"


def transfers(trace: TraceView) -> Intervals:
    return trace.gpu[trace.is_transfer].time - blocking_calls.readbacks(trace).time


def claim(trace: TraceView, unclaimed: Intervals) -> Intervals:
    if not trace.has_gpu:
        return Intervals.of()
    moving = transfers(trace)
    calls = trace.host.named(names.COPY_CALL)
    staging = calls[moving.within(calls.start, calls.end) > 0].time
    pinning = trace.host.named("^aten::_?pin_memory$").time
    uploads = blocking_calls.find(trace, uploads=True)
    after = blocking_calls.idle_after(trace, uploads, unclaimed - moving)
    return moving | staging | pinning | after


def measure_trace(trace: TraceView, time: Intervals) -> Finding:
    copies = trace.gpu[trace.is_transfer]
    name = copies.heaviest(time.within(copies.start, copies.end))
    if name is None:
        return found("staging")
    copies = copies[copies.name == copies.names.index(name)]
    moved = copies.amount.sum()
    return found(
        _variant(name, copies),
        place=name,
        count=len(copies),
        blocks_the_host=(transfers(trace) & time).total <= time.total / 2,
        mean_bytes=moved / len(copies) if moved > 0 else None,
        bytes_per_second=moved / (copies.duration.sum() or 1) * 1e6 if moved > 0 else None,
    )


def _variant(name: str, copies: Events) -> str:
    if not re.search(names.TO_GPU, name):
        return "download" if re.search(names.FROM_GPU, name) else "between_gpus"
    if np.median(copies.amount) <= blocking_calls.SMALL_BYTES:
        return "tiny_upload"
    return "pinned" if "Pinned" in name else "pageable" if "Pageable" in name else "upload"


def describe(finding: Finding) -> str:
    if finding.variant == "staging":
        return f"{waited(finding)} while the host prepared copies."
    m, why, sizes = finding.measurements, "for copies with no compute beside them", ""
    if m["blocks_the_host"]:
        why = "because copies block the host, which empties the GPU's queue"
    if "mean_bytes" in m:
        sizes = f", of {size(m['mean_bytes'])} on average, at {size(m['bytes_per_second'])}/s"
    return (
        f"{waited(finding)} {why}. "
        f"Most is from {quoted(finding.place or '')}: {rate(finding, 'transfer')}{sizes}."
    )


RULE = Rule(describe, sign=SIGN, claim=claim, measure_trace=measure_trace)
