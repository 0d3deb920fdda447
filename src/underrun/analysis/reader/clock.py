"""Sets a GPU's clock by the host's, where the two cannot both be right.

The profiler converts the GPU's times with one offset, which may be wrong from the start or drift.
Work cannot start before its launch, nor end after the host's wait for it has.
"""

import numpy as np

from underrun.analysis import names
from underrun.analysis.events import Events, Kind, Trace
from underrun.analysis.intervals import Floats, Ints, Mask

TOLERANCE_US = 50.0
"""Clocks that differ by less agree."""
# An idle GPU starts work as its launch returns or, if that blocks, this long after it began.
_LAUNCH_US = 15.0
# On a slow host it takes longer, but not this long.
_SLOW_US = 500.0
# Work that follows a longer gap than this was not queued: it began as soon as it was launched.
_GAP_US = 30.0
# A delay that changes faster than this is a queue that fills or drains, and not a clock's drift.
_MAX_DRIFT = 0.05
_PIECES = 8
_FEW = 3


def corrections(trace: Trace) -> Floats:
    """What to add to the times of each GPU event."""
    gpu, calls = trace.gpu, trace.host.of_kind(Kind.CALL)
    due = np.append(np.minimum(calls.end, calls.start + _LAUNCH_US), np.nan)[trace.launch_of]
    awaited, waits = waits_for_work(trace)
    shifts, devices = np.zeros(len(gpu)), trace.device_of
    for device in np.unique(devices[trace.launch_of >= 0]):
        own = devices == device
        events, mine = gpu[own], own[awaited]
        reach = np.maximum.accumulate(np.r_[-np.inf, events.end])[:-1]
        prompt, tied = events.start - reach > _GAP_US, ~np.isnan(due[own])
        least, ends = (due[own] - events.start)[tied], gpu.end[awaited[mine]]
        offset, drift = _fit(events.start[tied], least, prompt[tied], ends, waits[mine])
        shifts[own] = offset + drift * events.start
    return shifts


def waits_for_work(trace: Trace) -> tuple[Ints, Events]:
    """The indexes of GPU events, and for each a call that cannot have returned before it ended."""
    gpu, calls = trace.gpu, trace.host.of_kind(Kind.CALL)
    tied = np.flatnonzero(trace.launch_of >= 0)
    # Reading a result is a copy and then at once a stream's sync, or a copy to pageable memory.
    reads = tied[gpu.is_named(names.FROM_GPU)[tied]]
    call = trace.launch_of[reads]
    after = np.minimum(call + 1, len(calls) - 1)
    synced = calls.is_named("StreamSynchronize")[after] & (calls.lane[after] == calls.lane[call])
    blocks = synced | gpu.is_named("Pageable")[reads]
    awaited, waits = reads[blocks], (call + synced)[blocks]
    if len(tied) and len(np.unique(trace.device_of)) == 1:  # A sync does not name its device.
        order = tied[np.argsort(calls.end[trace.launch_of[tied]], kind="stable")]
        ends = gpu.end[order]
        is_latest = ends == np.maximum.accumulate(ends)
        latest = order[np.maximum.accumulate(np.where(is_latest, np.arange(len(order)), 0))]
        syncs = np.flatnonzero(calls.is_named("(Device|Ctx)Synchronize"))
        issued = np.searchsorted(calls.end[trace.launch_of[order]], calls.start[syncs], "right")
        awaited = np.r_[awaited, latest[issued[issued > 0] - 1]]
        waits = np.r_[waits, syncs[issued > 0]]
    return awaited, calls[waits]


def _fit(
    starts: Floats, least: Floats, prompt: Mask, ends: Floats, waits: Events
) -> tuple[float, float]:
    """An offset and a drift. Work at `starts` must move by `least`, and `ends` into `waits`."""
    drift = _drift(starts, least)
    most = waits.end - ends
    is_early = least.max() > TOLERANCE_US
    is_late = len(most) > 0 and np.median(most) < -TOLERANCE_US
    least, most = least - drift * starts, most - drift * ends
    offset = float(least.max())
    # Where prompt work agrees on one offset, a stray timestamp does not count.
    usual = float(np.median(least[prompt])) if prompt.sum() >= _FEW else np.nan
    agreed = np.mean(np.abs(least[prompt] - usual) < TOLERANCE_US) > 0.75 if prompt.any() else False
    if agreed and np.mean(least > usual + TOLERANCE_US) < 0.01:
        offset = usual
    elif not (is_early or is_late):
        return 0.0, 0.0
    # A wait that took a while ended with its work, which pins the clock from the other side.
    if not is_early and len(pinned := most[waits.duration > TOLERANCE_US]):
        if is_late:
            offset = offset if agreed else max(offset, float(np.median(pinned)))
        elif np.median(pinned) > offset + TOLERANCE_US:
            return 0.0, 0.0
    if len(most) and np.median(most) < offset - TOLERANCE_US:
        return 0.0, 0.0  # No clock would explain both.
    shifts = offset + drift * starts[[0, -1]]
    moves = shifts.max() > TOLERANCE_US or -shifts.min() > (TOLERANCE_US if is_late else _SLOW_US)
    return (offset, drift) if moves else (0.0, 0.0)


def _drift(starts: Floats, least: Floats) -> float:
    """The slope of the promptest launches, if they lie on a line all through the trace."""
    pieces = np.array_split(np.arange(len(starts)), min(_PIECES, len(starts)))
    best = np.array([piece[least[piece].argmax()] for piece in pieces])
    for on_line in (best, np.flatnonzero(_is_peak(least))):
        if len(on_line) < _FEW or not np.diff(starts[on_line]).all():
            continue
        times, shifts = starts[on_line], least[on_line]
        drift = float(np.median(np.diff(shifts) / np.diff(times)))
        rest = shifts - drift * times
        straight = np.mean(np.abs(rest - np.median(rest)) < TOLERANCE_US) >= 0.75
        if straight and abs(drift) < _MAX_DRIFT:
            return drift if abs(drift) * np.ptp(starts) > TOLERANCE_US else 0.0
    return 0.0


def _is_peak(least: Floats) -> Mask:
    """The first launches after the queue has drained, which are far prompter than those before."""
    peaks: Mask = np.diff(least, prepend=-np.inf) > 10 * TOLERANCE_US
    return peaks
