"""Which other thread keeps the GIL from the training thread, and for how long."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from underrun.analysis.evidence import stacks
from underrun.analysis.evidence.history import RecordingView
from underrun.analysis.intervals import Floats
from underrun.records.findings import Site

_MIN_SAMPLES = 3
# Of the time for which the threads were busy. Below it, they mostly work without the GIL.
# A sample must catch a holder twice, so one that has it half of the time shows in a quarter.
_HELD_SHARE = 1 / 5
# The training thread waits while they run, and while they hold the GIL and wait for a core.
_WAIT_PER_BUSY = 3


@dataclass(frozen=True)
class Holder:
    thread: str
    line: Site | None
    spent: Floats
    """What the training thread waited in each step."""


def find(history: RecordingView) -> Holder | None:
    samples = [s for s in history.recording.gil_samples if s.weight_s > 0]
    recent = [s for s in samples if history.start_s <= s.at_s <= history.ended_s[-1]]
    held = [sample for sample in recent if sample.held]
    busy = sum(min(sample.busy_s / sample.weight_s, 1) for sample in recent)
    if len(held) < max(_MIN_SAMPLES, _HELD_SHARE * busy):
        return None
    # A pool's threads differ only in their numbers.
    places = Counter(
        (re.sub(r"\d+", "", s.thread), stacks.users_line(history.stack(s.stack))) for s in held
    )
    (_, line), _ = places.most_common(1)[0]
    thread = next(s.thread for s in held if stacks.users_line(history.stack(s.stack)) == line)
    edges = np.array([(s.at_s - s.weight_s, s.at_s) for s in samples]).ravel()
    waits = np.array([(0, min(s.waited_s, _WAIT_PER_BUSY * s.busy_s)) for s in samples]).ravel()
    waited_s = np.interp(
        [history.ended_s - history.duration, history.ended_s],
        np.maximum.accumulate(edges),
        waits.clip(min=0).cumsum(),
    )
    return Holder(thread, line, np.minimum(waited_s[1] - waited_s[0], history.other))
