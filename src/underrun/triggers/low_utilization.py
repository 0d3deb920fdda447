"""The `low_utilization` trigger."""

from underrun.settings.schema import Ratio
from underrun.triggers.base import BaseTrigger, Judgement, Readings


class LowUtilizationTrigger(BaseTrigger, frozen=True):
    """Fires when the process's GPUs average below a fixed floor."""

    below: Ratio = 0.5

    title = "Low GPU utilization"

    def judge(self, readings: Readings) -> Judgement:
        if isinstance(readings.latest_utilization, str):
            return Judgement("waiting", readings.latest_utilization)
        return self.fire_below(
            self.below,
            readings.utilization,
            lambda rate: f"GPU utilization is {rate:.0%}, against a floor of {self.below:.0%}",
        )
