"""The `hang` trigger."""

from underrun.records.recording import NodeContext
from underrun.settings.schema import Period
from underrun.text import duration
from underrun.triggers.base import NO_STEP, BaseTrigger, Judgement, Readings

USUAL_STEPS_IN_A_HANG = 5


class HangTrigger(BaseTrigger, frozen=True):
    """Fires when nothing has progressed for `for_s`, and for several usual steps."""

    for_s: Period = 5 * 60.0

    title = "No progress"
    cooldown_group = "hang"
    ends_at_once = True

    def judge(self, readings: Readings) -> Judgement:
        progress, stalled_s = readings.progress, readings.stalled_s
        usual_s = max(progress.step_quantiles_s.get("p50", 0.0), progress.recent_step_s or 0.0)
        limit_s = max(self.for_s, USUAL_STEPS_IN_A_HANG * usual_s)
        reason = f"no progress for {duration(stalled_s)}"
        if stalled_s < limit_s:
            return Judgement("ok", f"{reason}, and the limit is {duration(limit_s)}")
        reason += f" after step {progress.steps:,}"
        return Judgement("firing", reason, NodeContext(window_s=stalled_s))

    def judge_start(self, readings: Readings) -> Judgement:
        if (idle_s := readings.idle_start_s) < self.for_s:
            return NO_STEP
        reason = f"no first step, {duration(idle_s)} after a start-up should have ended"
        return Judgement("firing", reason, NodeContext(window_s=idle_s))
