"""What other processes took of a GPU during each of a job's steps."""

from collections.abc import Sequence

import numpy as np

from underrun.analysis.evidence.history import RecordingView
from underrun.analysis.intervals import Floats
from underrun.records.neighbours import Neighbour

_NOTABLE = 0.1


def at_work(history: RecordingView) -> bool:
    """Whether a notable part of the window's utilization is known to be other processes'."""
    theirs = sum(
        point.utilization_ratio or 0
        for neighbour in history.context.neighbours
        for point in neighbour.points
        if neighbour.gpu in history.process.gpus and history.in_window(point.at)
    )
    return theirs > _NOTABLE * sum(history.in_window(point.at) for point in history.gpu_points)


class SharedGpu:
    """Arrays have an item for each recorded step, which is NaN where no reading covers it."""

    def __init__(self, history: RecordingView, uuid: str) -> None:
        self._history, self._points = history, history.context.gpu_history.get(uuid, ())
        self.index = next((gpu.index for gpu in history.context.gpus if gpu.uuid == uuid), None)
        self.neighbours = [one for one in history.context.neighbours if one.gpu == uuid]
        self.utilization = self._in_steps([point.utilization_ratio for point in self._points])
        """Of the whole GPU."""
        points = (point for neighbour in self.neighbours for point in neighbour.points)
        self.is_measured = any(point.utilization_ratio is not None for point in points)
        """Whether the driver tells processes apart. If not, one counts as 1 while it is there."""
        self.each = [self._taken_by(neighbour) for neighbour in self.neighbours]
        self.taken: Floats = np.minimum(np.sum(self.each, axis=0), 1)
        self.taken[np.isnan(self.utilization)] = np.nan

    def _taken_by(self, neighbour: Neighbour) -> Floats:
        ratios = {p.at: p.utilization_ratio if self.is_measured else 1 for p in neighbour.points}
        return self._in_steps([ratios.get(point.at, 0) for point in self._points])

    def _in_steps(self, readings: Sequence[float | None]) -> Floats:
        """A reading is the mean since the one before. A step may span many, or lie within one."""
        history, values = self._history, np.array(readings[1:], float)
        unknown = np.full_like(history.duration, np.nan)
        if not len(values):
            return unknown
        at_s = np.maximum.accumulate([point.at - history.epoch_s for point in self._points])

        def integral(of: Floats) -> Floats:
            total = np.append(0, np.cumsum(of * np.diff(at_s)))
            ended, began = (np.interp(t, at_s, total) for t in (history.ended_s, history.began_s))
            return np.asarray(ended - began)

        known_s = integral(np.isfinite(values).astype(float))
        return np.divide(integral(np.nan_to_num(values)), known_s, out=unknown, where=known_s > 0)
