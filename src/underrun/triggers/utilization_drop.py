"""The `utilization_drop` trigger."""

from underrun.settings.schema import Ratio
from underrun.triggers.base import BaseTrigger, Judgement, Readings


class UtilizationDropTrigger(BaseTrigger, frozen=True):
    """Fires when the process's GPUs average a share below its own baseline."""

    by: Ratio = 0.3

    title = "A drop in GPU utilization"
    uses_baseline = True

    def judge(self, readings: Readings) -> Judgement:
        if isinstance(readings.latest_utilization, str):
            return Judgement("waiting", readings.latest_utilization)
        if (baseline := readings.utilization.baseline) is None:
            return Judgement("waiting", "no baseline yet")
        return self.fire_below(
            baseline * (1 - self.by),
            readings.utilization,
            lambda rate: f"GPU utilization is {rate:.0%}, against a usual {baseline:.0%}",
        )
