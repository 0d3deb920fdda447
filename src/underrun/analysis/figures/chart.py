"""The history up to the trigger, cut down to what a report can draw."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import numpy as np

from underrun.analysis.evidence import stacks
from underrun.analysis.evidence.history import RecordingView
from underrun.analysis.intervals import Floats
from underrun.records.causes import Cause
from underrun.records.history import Chart, Series, ThreadStack

COLUMNS = 120
# The chart spans this many windows, so that what went before shows too.
_WINDOWS = 6
_LEAST_SPAN_S = 300.0
_SHORTEST_SPAN_S = 1e-3
_TOP_FRAMES = 12
_MOST_FRAMES = 32


def draw(history: RecordingView, spent: Mapping[Cause, Floats]) -> Chart | None:
    if not history.steps:
        return None
    wanted_s = max(
        _LEAST_SPAN_S, _WINDOWS * history.window_s, 2 * (history.trigger_s - history.start_s)
    )
    span_s = max(min(history.trigger_s - history.began_s[0], wanted_s), _SHORTEST_SPAN_S)
    edges = np.linspace(history.trigger_s - span_s, history.trigger_s, COLUMNS + 1)

    def in_columns(amounts: Floats) -> Floats:
        """A step that spans several columns is shared among them."""
        ends = np.r_[history.began_s[0], history.ended_s]
        return np.diff(np.interp(edges, ends, np.r_[0, np.cumsum(amounts)]))

    steps = in_columns(np.ones(len(history.duration)))
    steps[steps < 1e-9] = np.nan
    # What samples charged to a line holds only for the window that they were taken in.
    times = {str(c): np.where(history.window, t, history.spent.get(c, 0)) for c, t in spent.items()}
    times = {"other": np.maximum(history.duration - sum(times.values()), 0), **times}
    cpu = pairwise(history.readings(lambda usage: usage.cpu_seconds))
    cores = [(b[0], (b[1] - a[1]) / (b[0] - a[0])) for a, b in cpu if b[0] > a[0]]
    allocated = [(point.at, point.gpu_allocated_bytes) for point in history.points]
    used = [(point.at, point.memory_used_bytes) for point in history.gpu_points]
    busy = [(point.at, point.utilization_ratio) for point in history.gpu_points]
    wall = edges + history.epoch_s
    return Chart(
        span_s=round(float(span_s), 3),
        step_us={c: _series(1e6 * in_columns(t) / steps) for c, t in times.items() if t.any()},
        evaluating=tuple((in_columns(history.column("evaluation")) > 0).tolist()),
        gpu_utilization_ratio=_resample(wall, busy),
        gpu_memory_bytes=_resample(wall, allocated if history.uses_cuda else used),
        host_memory_bytes=_resample(edges, history.readings(lambda usage: usage.resident_bytes)),
        cpu_cores=_resample(edges, cores),
    )


def threads(history: RecordingView) -> tuple[ThreadStack, ...]:
    return tuple(
        ThreadStack(thread.name, thread.training, _shortened(history.stack(thread.stack)))
        for thread in history.recording.threads
    )


def _shortened(stack: stacks.Stack) -> stacks.Stack:
    users = (frame for frame in stack[_TOP_FRAMES:] if not frame.library)
    return (*stack[:_TOP_FRAMES], *users)[:_MOST_FRAMES]


def _resample(edges: Floats, readings: Iterable[tuple[float, float | None]]) -> Series:
    """The mean of each column's readings, in which `None` stands for a gap."""
    at, values = np.array([r for r in readings if r[1] is not None], float).reshape(-1, 2).T
    counts = np.histogram(at, edges)[0]
    if not counts.any():
        return ()
    return _series(np.histogram(at, edges, weights=values)[0] / np.where(counts, counts, np.nan))


def _series(values: Floats) -> Series:
    return tuple(float(f"{value:.4g}") if np.isfinite(value) else None for value in values)
