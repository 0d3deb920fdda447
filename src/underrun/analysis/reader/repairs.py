"""Mends times that are well formed, and yet do not show how the job runs."""

from dataclasses import replace

import numpy as np

from underrun.analysis import names
from underrun.analysis.events import Events, Kind, Trace
from underrun.analysis.intervals import Floats, Intervals, Mask
from underrun.analysis.phrases import took
from underrun.analysis.reader import clock
from underrun.text import counted

# Timestamps jitter by microseconds, so only a longer overrun shows that a duration is wrong.
_OVERRUN_US = 100.0
# A first collective waited for a peer's profiler if it is this long, and this much the longest.
_PEER_WAIT_US = 50_000.0
_PEER_WAIT_FACTOR = 5


def repair(trace: Trace) -> None:
    """Changes the trace in place, with a warning for each kind of change."""
    if len(trace.gpu):
        corrupt = _end_at(trace, _ends_by_stream(trace))
        _set_clock(trace)
        corrupt += _end_at(trace, _ends_by_waits(trace))
        if corrupt:
            trace.warnings.append(
                f"Shortened {counted(corrupt, 'GPU event')} that outlasted later work on the same "
                "stream, or the host's wait. The recorded durations are corrupt, and the new ones "
                "are estimates."
            )
    _leave_out_wait_for_peers(trace)


def _end_at(trace: Trace, ends: Floats) -> int:
    changed = int(np.count_nonzero(ends != trace.gpu.end))
    if changed:
        trace.gpu = replace(trace.gpu, end=ends)
    return changed


def _ends_by_stream(trace: Trace) -> Floats:
    """A stream runs one thing at a time, but for a graph's branches and a kernel's early launch."""
    gpu = trace.gpu
    order = np.argsort(gpu.lane, kind="stable")
    this, then = order[:-1], order[1:]
    start, end, lane, launch = (v[order] for v in (gpu.start, gpu.end, gpu.lane, gpu.correlation))
    # Each event is held against the first one of the next launch.
    firsts = np.flatnonzero((np.diff(launch) != 0) | (launch[1:] < 0) | (np.diff(lane) != 0)) + 1
    other = np.append(firsts, 0)[np.searchsorted(firsts, np.arange(len(this)), "right")]
    # A kernel may start while the one before it runs, but nothing later ends before that one.
    apart = lane * (end.max() - end.min() + 1)  # Lays the streams end to end, for one pass.
    soonest_end = np.minimum.accumulate((end + apart)[::-1])[::-1] - apart
    limit = np.where(gpu.is_kind(Kind.KERNEL)[this], soonest_end[other], start[other])
    overruns = (lane[other] == lane[:-1]) & (start[other] > start[:-1])
    overruns &= end[:-1] > limit + _OVERRUN_US
    if not overruns.any():
        return gpu.end
    this, then = this[overruns], then[overruns]
    corrupt = np.isin(np.arange(len(gpu)), this)
    # Work that had to queue began as this one ended. Otherwise its namesakes are the best guess.
    delay = gpu.start - np.append(trace.host.of_kind(Kind.CALL).start, np.nan)[trace.launch_of]
    queued = delay[then] > np.fmin.reduce(delay) + _OVERRUN_US
    ends = gpu.end.copy()
    ends[this] = np.minimum(
        gpu.start[then], np.where(queued, np.inf, _usual_ends(gpu, corrupt)[this])
    )
    return ends


def _ends_by_waits(trace: Trace) -> Floats:
    """The last event of a stream has no successor, but the host may have waited for it."""
    gpu, (awaited, waits) = trace.gpu, clock.waits_for_work(trace)
    overruns = (gpu.start[awaited] < waits.end) & (gpu.end[awaited] > waits.end + 10 * _OVERRUN_US)
    if not overruns.any():
        return gpu.end
    awaited, waits = awaited[overruns], waits[overruns]
    usual = _usual_ends(gpu, np.isin(np.arange(len(gpu)), awaited))[awaited]
    ends = gpu.end.copy()
    waited = waits.duration > _OVERRUN_US
    np.minimum.at(ends, awaited, np.minimum(waits.end, np.where(waited, np.inf, usual)))
    return ends


def _usual_ends(gpu: Events, corrupt: Mask) -> Floats:
    """Each event's end, if it lasted as long as its sound namesakes. With none, its start."""
    sound = gpu[~corrupt]
    means = sound.by_name(sound.duration) / np.maximum(sound.by_name(), 1)
    ends: Floats = gpu.start + means[gpu.name]
    return ends


def _set_clock(trace: Trace) -> None:
    shifts, gpu = clock.corrections(trace), trace.gpu
    if shifts.any():
        moved = replace(gpu, start=gpu.start + shifts, end=gpu.end + shifts)
        order = np.argsort(moved.start, kind="stable")
        trace.launch_of, trace.gpu = trace.launch_of[order], moved[order]
        trace.warnings.append(
            f"The GPU's clock is up to {took(np.abs(shifts).max())} off the host's. Its events "
            "were moved to fit their launches."
        )


def _leave_out_wait_for_peers(trace: Trace) -> None:
    """A rank whose profiler starts first waits for the others in its first collective."""
    gpu, host = trace.gpu, trace.host
    is_collective = gpu.is_kind(Kind.KERNEL) & gpu.is_named(names.COLLECTIVE_KERNEL)
    on_gpu = is_collective.any()
    collectives = gpu[is_collective] if on_gpu else host.named(names.HOST_COLLECTIVE)
    if not len(collectives):
        return
    index = int(collectives.duration.argmax())
    start, end = collectives.start[index], collectives.end[index]
    alike = collectives.name == collectives.name[index]
    later = collectives.start >= end
    if (alike & (collectives.end < start)).any() or np.count_nonzero(alike & later) < 2:
        return
    if end - start < max(_PEER_WAIT_US, _PEER_WAIT_FACTOR * collectives.duration[later].max()):
        return
    # Only later steps show that the wait is not a part of every step.
    calls = host.of_kind(Kind.CALL)
    launch = trace.launch_of[is_collective][index] if on_gpu else -1
    issued, steps = np.append(calls.start, start)[launch], host.named(names.STEP)
    if len(steps) == 1 or (len(steps) and issued > steps.end[0]):
        return
    usual_us = np.median(collectives.duration[alike & later])
    work = gpu[~is_collective].time if len(gpu) else host.named("^aten::").time
    # The host may run ahead meanwhile. A moment for each of its events keeps them in order.
    wait = (
        Intervals.of([start + usual_us], [end]) - work - Intervals.of(host.start, host.start + 0.01)
    )
    if wait.total > _PEER_WAIT_US:
        trace.gpu, trace.host = _without(wait, gpu), _without(wait, host)
        trace.peer_wait_us = round(wait.total, 3)
        trace.warnings.append(
            f"The first collective waited {took(wait.total)} for another rank, unlike the later "
            "ones, as when recordings start apart. That wait was left out."
        )


def _without(time: Intervals, events: Events) -> Events:
    """As if the clocks had stood still for that time."""
    start, end = (t - time.within(time.start[:1], t).clip(0) for t in (events.start, events.end))
    start = np.maximum.accumulate(start.round(3))
    return replace(events, start=start, end=np.maximum(end.round(3), start))
