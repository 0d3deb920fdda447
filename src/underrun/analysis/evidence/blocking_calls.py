"""Calls that block the host until the GPU has caught up, and the idleness that follows them."""

import numpy as np

from underrun.analysis import names
from underrun.analysis.events import Events, Kind
from underrun.analysis.evidence.trace import TraceView
from underrun.analysis.intervals import Floats, Intervals, count_within, following

# With at most this many launches between two such calls, the loop is in lockstep with the GPU.
_LOCKSTEP_LAUNCHES = 8
SMALL_BYTES = 64 * 1024
"""Up to this size a copy's time is latency and not bandwidth: a round trip, not a transfer."""
_SMALL_US = 10


def find(trace: TraceView, uploads: bool = False) -> Events:
    """Those that wait for a result, or with `uploads` those that wait for a copy to the GPU."""
    calls, gpu = trace.calls, trace.gpu
    tied = gpu.is_kind(Kind.COPY) & (trace.launch_of >= 0)
    # A copy that ends before its call does has blocked the host, whatever the call's name.
    blocks = calls.is_named(names.SYNC_CALL)
    blocks[trace.launch_of[tied & (gpu.end <= trace.queued_at)]] = True
    blocks &= np.isin(calls.lane, trace.threads) & (calls.start < trace.end)
    blocking = calls[blocks]
    # A blocking `.to(device)` is a copy, then a stream's sync with no launch between.
    sent_at = np.sort(trace.launched_at[tied & gpu.is_named(names.TO_GPU)])
    latest = np.searchsorted(trace.launches.start, blocking.start, "right") - 1
    is_upload = np.isin(np.r_[trace.launches.start, np.nan][latest], sent_at)
    is_upload &= ~blocking.is_named("(Device|Event|Ctx)Synchronize")
    return blocking[is_upload == uploads]


def readbacks(trace: TraceView) -> Events:
    copies = trace.gpu.named(names.FROM_GPU)
    unsized = np.isnan(copies.amount)
    return copies[np.where(unsized, copies.duration <= _SMALL_US, copies.amount <= SMALL_BYTES)]


def round_trips(trace: TraceView, blocking: Events) -> tuple[Floats, Floats]:
    """When each began and ended. Calls with no launch between them are one trip."""
    launched = np.searchsorted(trace.launches.start, blocking.start, "right")
    first = np.unique(launched, return_index=True)[1]
    return blocking.start[first], np.maximum.reduceat(blocking.end, first)


def idle_after(trace: TraceView, blocking: Events, unclaimed: Intervals) -> Intervals:
    """The idle time that these calls caused.

    Had the host not been blocked, it would have been that much further ahead. So a trip is charged
    with as much of the idleness after it as it blocked, and at least with the gap until new work.
    """
    if not len(blocking):
        return Intervals.of()
    start, end = round_trips(trace, blocking)
    made_up = (unclaimed - trace.pauses).after(end, blocking.time.within(start, end))
    next_trip = np.r_[start[1:], trace.end]
    until = np.minimum(np.maximum(made_up, following(trace.gpu.start, end, 0)), next_trip)
    lockstep = count_within(trace.launches.start, end, next_trip) <= _LOCKSTEP_LAUNCHES
    lockstep[-1] = False
    return Intervals.of(start, np.where(lockstep, next_trip, until)) - trace.pauses
