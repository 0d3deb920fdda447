"""Reads a PyTorch trace in any of its forms, and mends what can be mended."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from underrun.analysis.events import GPU_KINDS, Events, Kind, Trace
from underrun.analysis.intervals import Floats, Mask
from underrun.analysis.reader.columns import Columns
from underrun.analysis.reader.scanner import Scanner, not_a_trace
from underrun.analysis.reader.source import Source
from underrun.text import counted, printable

T = TypeVar("T")

_SECOND_US = 1e6
_DAY_US = 86_400 * _SECOND_US


class _Distributed(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None


class _Device(msgspec.Struct):
    id: int
    name: str


def read(path: Path, advance: Callable[[int], None] = lambda count: None) -> Trace:
    """Raises `Unreadable` for what is not a trace. `advance` is told of the bytes read."""
    source = Source(path, advance)
    scanner = Scanner(source)
    columns = Columns()
    for batch in scanner:
        columns.add(batch)
    raw, lanes, count = columns.finish(), list(columns.lanes), columns.count
    thinned = columns.is_thinned()
    del columns
    host, gpu, implausible = _tidy(raw)
    if not (len(gpu) or host.is_kind(Kind.OP, Kind.RANGE, Kind.FRAME, Kind.CALL).any()):
        raise not_a_trace("it holds no ops, ranges or kernels")

    metadata = scanner.metadata.decode(errors="replace").strip()
    distributed = _metadata(metadata, "distributedInfo", _Distributed) or _Distributed()
    devices = _metadata(metadata, "deviceProperties", list[_Device]) or []
    trace = Trace(host, gpu, lanes, count, distributed.rank, distributed.world_size)
    trace.devices = {str(device.id): printable(device.name[:80]) for device in devices}
    trace.cut_short, trace.thinned = not scanner.complete, thinned
    trace.host_only = bool(_metadata(metadata, "underrun_host_only", bool))
    if trace.cut_short:
        trace.warnings.append("The file is cut short, and was analysed as far as it goes.")
    elif source.broken or (metadata.startswith("{") and not metadata.endswith("}")):
        trace.warnings.append("The file is cut short or damaged after its last event.")
    for number, fate in (
        (scanner.repaired, "Repaired {} with invalid JSON."),
        (scanner.dropped, "Dropped {} too damaged to read."),
        (implausible, "Dropped {} with an impossible time or duration."),
    ):
        if number:
            trace.warnings.append(fate.format(counted(number, "event")))
    return trace


def _metadata(text: str, key: str, shape: type[T]) -> T | None:
    if not (match := re.search(rf'"{key}"\s*:\s*', text)):
        return None
    value = re.sub(r'":\s*(?=[,}])', '": null', text[match.end() :])
    try:
        return msgspec.convert(json.JSONDecoder(strict=False).raw_decode(value)[0], shape)
    except (ValueError, RecursionError, msgspec.ValidationError):
        return None


def _tidy(raw: Events) -> tuple[Events, Events, int]:
    """Host and GPU events in order and timed from the first, and how many were implausible.

    To spare memory, this turns the file's times and durations into starts and ends in place.
    """
    start, duration = raw.start, raw.end
    wanted = ~raw.is_kind(Kind.IGNORED, Kind.RECORDING)
    on_gpu = raw.is_kind(*GPU_KINDS)
    with np.errstate(invalid="ignore", over="ignore"):
        kept = wanted & (np.abs(start) < 2**63) & (duration >= 0)
        if kept.any():
            kept &= _plausible_start(start, kept)
            kept &= _plausible_end(raw, kept, on_gpu)
        # Subtracting first keeps the nanoseconds of a duration beside a start at epoch scale.
        start -= start[kept].min() if kept.any() else 0
        start.round(3, out=start)
        duration += start
        duration.round(3, out=duration)
    implausible = int((wanted & ~kept).sum())
    # Without a category, the GPU's copy of a range looks like the host's, but for its lane.
    mirrored = np.isin(raw.lane, np.unique(raw.lane[on_gpu])) & raw.is_kind(Kind.RANGE)
    return _sorted(raw, kept & ~on_gpu & ~mirrored), _sorted(raw, kept & on_gpu), implausible


def _sorted(events: Events, mask: Mask) -> Events:
    index = np.flatnonzero(mask)
    return events[index[np.lexsort((-events.end[index], events.start[index]))]]


def _plausible_start(start: Floats, kept: Mask) -> Mask:
    timed = start[kept & (start != 0)]
    if not len(timed):
        return kept
    near: Mask = np.abs(start - np.quantile(timed, 0.5, method="lower")) < _DAY_US
    timed = start[kept & near & (start != 0)]
    # A start of 0 is a lost timestamp, unless the trace's clock begins there.
    if timed.min() > max(np.ptp(timed), 10 * _SECOND_US):
        near &= start != 0
    return near


def _plausible_end(raw: Events, kept: Mask, on_gpu: Mask) -> Mask:
    """Nothing lasts far beyond the recording. Without its span, the last start stands for it."""
    end = raw.start + raw.end
    last_start = raw.start[kept].max()
    extent = last_start - raw.start[kept].min()
    recorded = end[raw.is_kind(Kind.RECORDING) & (end >= last_start) & (end < last_start + _DAY_US)]
    if len(recorded):
        within: Mask = end <= recorded.max() + max(extent, _SECOND_US)
        return within
    # The host may sleep through the end of a trace, but it does not leave the GPU far behind.
    host = ~on_gpu & (end <= last_start + max(10 * extent, 600 * _SECOND_US))
    horizon = end[kept & host].max(initial=last_start)
    gpu = on_gpu & (end <= horizon + max(10 * extent, 10 * _SECOND_US))
    plausible: Mask = host | gpu
    return plausible
