"""The `low_utilization` trigger."""

from underrun.records.recording import NodeContext
from underrun.settings.schema import Ratio
from underrun.text import duration
from underrun.triggers.base import NO_STEP, BaseTrigger, Judgement, Readings

WASTED_SHARE = 0.25
"""Of the job's time. Passes that leave the GPU idle for less are the usual price of evaluation."""


class LowUtilizationTrigger(BaseTrigger, frozen=True):
    """Fires when the process's GPUs average below a fixed floor."""

    below: Ratio = 0.5

    title = "Low GPU utilization"

    def judge(self, readings: Readings) -> Judgement:
        if isinstance(readings.latest_utilization, str):
            return Judgement("waiting", readings.latest_utilization)
        in_steps = self.fire_below(
            self.below,
            readings.utilization,
            lambda rate: f"GPU utilization is {rate:.0%}, against a floor of {self.below:.0%}",
        )
        return in_steps if in_steps.state == "firing" else self._in_evaluation(readings) or in_steps

    def judge_start(self, readings: Readings) -> Judgement:
        utilization = readings.latest_utilization
        if isinstance(utilization, str) or utilization >= self.below:
            return NO_STEP
        if readings.idle_start_s < self.for_s:
            return NO_STEP
        reason = f"GPU utilization is {utilization:.0%}, and no step has ended yet"
        return Judgement("firing", reason, NodeContext(window_s=readings.idle_start_s))

    def _in_evaluation(self, readings: Readings) -> Judgement | None:
        passes = readings.evaluation
        if passes.seconds < 2 * self.for_s or passes.busy_s >= self.below * passes.seconds:
            return None
        if passes.seconds - passes.busy_s < WASTED_SHARE * passes.span_s:
            return None
        reason = (
            f"evaluation took {duration(passes.seconds)} of the last {duration(passes.span_s)}, "
            f"at {passes.busy_s / passes.seconds:.0%} GPU utilization"
        )
        return Judgement("firing", reason, NodeContext(window_s=self.for_s))
