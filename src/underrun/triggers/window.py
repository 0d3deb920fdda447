"""Whether a rate has stayed low: busy seconds, or steps, per second."""

import statistics
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

MIN_STEPS = 3
BASELINE_WINDOWS = 20
STEADY_WINDOWS = 4
"""A rate that held for this many windows in a row is one that the process can keep up."""
MAX_SLICES = 7200
SCALES = (1, 2, 4)
"""Windows looked back over. Stalls that recur slowly need the longer ones to show as a pattern."""


class Slice(NamedTuple):
    """A stretch of a process's training, about a second long."""

    seconds: float
    steps: int
    rate: float


class Series:
    """A rate since warm-up, and the process's own baseline for it."""

    def __init__(self) -> None:
        self.slices: deque[Slice] = deque(maxlen=MAX_SLICES)
        self._windows: deque[float] = deque(maxlen=BASELINE_WINDOWS)
        self._open_window: list[Slice] = []
        self._latest: deque[float] = deque([0.0], maxlen=STEADY_WINDOWS)
        self._best_steady = 0.0

    @property
    def baseline(self) -> float | None:
        """The usual rate of late, or the best steady one, so that it does not follow a drift."""
        if not self._windows:
            return None
        return max(statistics.median_high(self._windows), self._best_steady)

    def add(self, piece: Slice, for_s: float, normal_share: float, longest_for_s: float) -> None:
        """A window under `normal_share` of the baseline is left out, so that it holds still."""
        self.slices.append(piece)
        self._open_window.append(piece)
        if closed := window(self._open_window, for_s):
            self._open_window = []
            if mean(closed) >= normal_share * (self.baseline or 0):
                self._windows.append(mean(closed))
            self._latest.append(mean(closed))
            self._best_steady = max(self._best_steady, min(self._latest))
            needed = window(self.slices, longest_for_s, SCALES[-1])
            while needed and len(self.slices) > len(needed):
                self.slices.popleft()
        del self._open_window[:-MAX_SLICES]

    def mark_gap(self) -> None:
        """Data is missing, and no window may reach across the gap."""
        self.slices.clear()
        self._open_window = []


def window(slices: Sequence[Slice], for_s: float, scale: int = 1) -> list[Slice] | None:
    """The latest slices that span `for_s` and three steps, `scale` times over. Newest first."""
    found, seconds, steps = [], 0.0, 0
    for piece in reversed(slices):
        found.append(piece)
        seconds += piece.seconds
        steps += piece.steps
        if seconds >= for_s * scale and steps >= MIN_STEPS * scale:
            return found
    return None


def span_s(slices: Sequence[Slice]) -> float:
    return sum(piece.seconds for piece in slices)


def mean(slices: Sequence[Slice]) -> float:
    return sum(piece.rate * piece.seconds for piece in slices) / span_s(slices)


def stayed_below(slices: Sequence[Slice], threshold: float, for_s: float) -> list[Slice] | None:
    """The window that averages below `threshold`, unless one short dip explains it."""
    latest = window(slices, for_s)
    if latest is None or mean(latest) >= threshold:
        return None
    for scale in SCALES:
        looked_at = window(slices, for_s, scale)
        if looked_at and mean(looked_at) < threshold and _lasts(looked_at, threshold, for_s):
            return looked_at
    return None


def _lasts(slices: list[Slice], threshold: float, for_s: float) -> bool:
    runs = [(low, list(run)) for low, run in groupby(slices, lambda p: p.rate < threshold)]
    dips = [index for index, (low, _) in enumerate(runs) if low]
    if not dips:
        return False
    longest = max(dips, key=lambda index: span_s(runs[index][1]))
    if span_s(runs[longest][1]) >= for_s:
        return True
    first_to_last_s = sum(span_s(run) for _, run in runs[dips[0] : dips[-1] + 1])
    rest = [piece for index, (_, run) in enumerate(runs) if index != longest for piece in run]
    return first_to_last_s >= for_s and mean(rest) < threshold
