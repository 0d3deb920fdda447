"""The `slowdown` trigger."""

from typing import Annotated

from underrun.settings import values
from underrun.text import duration
from underrun.triggers.base import BaseTrigger, Judgement, Readings


class SlowdownTrigger(BaseTrigger, frozen=True):
    """Fires when the mean step takes a multiple of the process's own baseline."""

    factor: Annotated[float, values.factor] = 1.5

    title = "Slower steps"
    uses_baseline = True

    def judge(self, readings: Readings) -> Judgement:
        if (baseline := readings.step_rate.baseline) is None:
            return Judgement("waiting", "no baseline yet")
        usual = duration(1 / baseline)
        return self.fire_below(
            baseline / self.factor,
            readings.step_rate,
            lambda rate: f"a step takes {duration(1 / rate)}, against a usual {usual}",
        )
