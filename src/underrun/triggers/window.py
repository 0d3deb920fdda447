"""Whether a rate has stayed low: busy seconds, or steps, per second."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

MIN_STEPS = 3
SCALES = (1, 2, 4)
"""Windows looked back over. Stalls that recur slowly need the longer ones to show as a pattern."""


class Slice(NamedTuple):
    """A stretch of a process's training, about a second long."""

    seconds: float
    steps: int
    rate: float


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
