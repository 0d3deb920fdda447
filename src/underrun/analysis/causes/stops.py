"""Calls that block the host until the GPU has caught up, and the idleness that follows them."""

from dataclasses import dataclass

import numpy as np

from underrun.analysis import names
from underrun.analysis.events import Events, Kind
from underrun.analysis.intervals import Floats, Intervals, count_within, following
from underrun.analysis.scene import Scene

# With no more launches than this between two stops, the loop runs in lockstep with the GPU.
_LOCKSTEP_LAUNCHES = 8


@dataclass(frozen=True)
class Stops:
    uploads: Events
    """Those that wait for a copy to the GPU."""
    reads: Events
    """Those that wait for a result."""


def find_stops(scene: Scene) -> Stops:
    calls, gpu = scene.calls, scene.gpu
    tied = gpu.is_kind(Kind.COPY) & (scene.launch_of >= 0)
    # A copy that ends before its call does has blocked the host, whatever the call's name.
    blocks = calls.is_named(names.SYNC_CALL)
    blocks[scene.launch_of[tied & (gpu.end <= scene.queued_at)]] = True
    blocks &= np.isin(calls.lane, scene.threads) & (calls.start < scene.end)
    stops = calls[blocks]
    # A blocking `.to(device)` is a copy, then a stream's sync with no launch between.
    uploads = np.sort(scene.launched_at[tied & gpu.is_named(names.TO_GPU)])
    latest = np.searchsorted(scene.launches.start, stops.start, "right") - 1
    is_upload = np.isin(np.r_[scene.launches.start, np.nan][latest], uploads)
    is_upload &= ~stops.is_named("(Device|Event|Ctx)Synchronize")
    return Stops(stops[is_upload], stops[~is_upload])


def round_trips(scene: Scene, stops: Events) -> tuple[Floats, Floats]:
    """When each began and ended. Stops with no launch between them are one trip."""
    launched = np.searchsorted(scene.launches.start, stops.start, "right")
    first = np.unique(launched, return_index=True)[1]
    return stops.start[first], np.maximum.reduceat(stops.end, first)


def aftermath(scene: Scene, stops: Events, unclaimed: Intervals) -> Intervals:
    """The idle time that these stops caused.

    Had the host not been blocked, it would have been that much further ahead. So a trip is charged
    with as much of the idleness after it as it blocked, and at least with the gap until new work.
    """
    if not len(stops):
        return Intervals.of()
    start, end = round_trips(scene, stops)
    repaid = (unclaimed - scene.pauses).after(end, stops.time.within(start, end))
    next_trip = np.r_[start[1:], scene.end]
    until = np.minimum(np.maximum(repaid, following(scene.gpu.start, end, 0)), next_trip)
    lockstep = count_within(scene.launches.start, end, next_trip) <= _LOCKSTEP_LAUNCHES
    lockstep[-1] = False
    return Intervals.of(start, np.where(lockstep, next_trip, until)) - scene.pauses
