"""The `memory_growth` trigger."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

from underrun.records.recording import NodeContext
from underrun.settings.schema import Period
from underrun.text import duration, size
from underrun.triggers.base import BaseTrigger, Judgement, Readings

SCALES = (1, 3)
"""Windows looked back over. A leak in each validation pass shows only over several."""
CHECKPOINTS = (0.0, 0.25, 0.5, 0.75, 0.95)
STEADY = 0.5
"""Every quarter of the window must add this share of the mean quarter, or it is levelling off."""
MIN_GROWTH_BYTES = 32 * 2**20
MIN_GROWTH_RATIO = 0.02


class MemoryGrowthTrigger(BaseTrigger, frozen=True):
    """Fires when GPU tensors or private host memory grow steadily."""

    for_s: Period = 10 * 60.0

    title = "Growing memory"
    cooldown_group = "memory_growth"

    def judge(self, readings: Readings) -> Judgement:
        if (growth := readings.growth) is None:
            return Judgement("ok", "no steady growth")
        where = "GPU" if growth.memory == "gpu" else "host"
        reason = f"{where} memory grows by {size(growth.bytes_per_second * 60)} a minute"
        if growth.seconds_left is not None:
            reason += f", and runs out in {duration(growth.seconds_left)}"
        return Judgement("firing", reason, NodeContext(growth=growth))


def growth_rate(readings: Sequence[tuple[float, int]], for_s: float) -> float | None:
    """Bytes per second, from (time, bytes) in order of time. `None` if it is not growing."""
    for scale in SCALES:
        span_s = for_s * scale
        if len(readings) < len(CHECKPOINTS) or readings[-1][0] - readings[0][0] < span_s:
            return None
        start = readings[-1][0] - span_s
        # Only what is never given back counts, so that peaks and sawtooths are no growth.
        floors = [
            min(used for at, used in readings if at >= start + span_s * share)
            for share in CHECKPOINTS
        ]
        grown = floors[-1] - floors[0]
        least = STEADY * grown / (len(floors) - 1)
        steady = all(later - earlier >= least for earlier, later in pairwise(floors))
        if steady and grown >= max(MIN_GROWTH_BYTES, MIN_GROWTH_RATIO * floors[0]):
            # A sawtooth's troughs are missed by up to one reading's rise, and may seem to climb.
            rise = statistics.median(b[1] - a[1] for a, b in pairwise(readings))
            if grown < (len(floors) - 1) * rise:
                continue
            return grown / (span_s * CHECKPOINTS[-1])
    return None
