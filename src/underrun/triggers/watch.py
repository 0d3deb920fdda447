"""The five triggers, for one process."""

import statistics
from collections import deque
from collections.abc import Callable

from underrun.records import Record
from underrun.records.captures import Trigger
from underrun.records.recording import Growth, ProcessPoint
from underrun.records.snapshot import Progress
from underrun.records.status import State, TriggerState
from underrun.settings.schema import Rule, Triggers
from underrun.text import duration, size
from underrun.triggers import memory
from underrun.triggers.window import SCALES, Slice, mean, span_s, stayed_below, window

BASELINE_WINDOWS = 20
MAX_SLICES = 7200
EVALUATION_SHARE = 0.1
"""With more evaluation than this in it, a second's utilization is left out."""
USUAL_STEPS_IN_A_HANG = 5
FAR_OFF_S = 24 * 3600
"""Memory that lasts longer than this is not climbing toward a crash."""


class Judgement(Record, frozen=True):
    state: TriggerState
    window_s: float | None = None
    growth: Growth | None = None


class Series:
    """A rate since warm-up, and the process's own baseline for it."""

    def __init__(self) -> None:
        self.slices: deque[Slice] = deque(maxlen=MAX_SLICES)
        self._windows: deque[float] = deque(maxlen=BASELINE_WINDOWS)
        self._unsettled: list[Slice] = []

    @property
    def baseline(self) -> float | None:
        return statistics.median_high(self._windows) if self._windows else None

    def add(self, piece: Slice, for_s: float, normal_share: float, longest_for_s: float) -> None:
        """A window under `normal_share` of the baseline is kept out of it, which freezes it."""
        self.slices.append(piece)
        self._unsettled.append(piece)
        if settled := window(self._unsettled, for_s):
            self._unsettled = []
            if mean(settled) >= normal_share * (self.baseline or 0):
                self._windows.append(mean(settled))
            needed = window(self.slices, longest_for_s, SCALES[-1])
            while needed and len(self.slices) > len(needed):
                self.slices.popleft()
        del self._unsettled[:-MAX_SLICES]

    def break_off(self) -> None:
        """Data is missing, and no window may reach across the gap."""
        self.slices.clear()
        self._unsettled = []


class Watch:
    def __init__(self) -> None:
        self.progress = Progress()
        self.busy, self.pace = Series(), Series()
        self._reported_at: float | None = None
        self._utilization: float | str = "no reading yet"
        self._memory: dict[str, deque[tuple[float, int]]] = {"gpu": deque(), "host": deque()}
        self._growth: Growth | None = None

    def observe(
        self, now: float, progress: Progress, busy: float | str | None, rules: Triggers
    ) -> None:
        """`busy` is its GPUs' utilization, or why that is unknown, or `None` if not read anew."""
        before, since = self.progress, self._reported_at
        warm = self._warmup_left_s(rules) <= 0
        self.progress, self._reported_at = progress, now
        self._utilization = self._utilization if busy is None else busy
        busy = self._utilization
        if since is None or now <= since or not warm:
            return
        steps, seconds = progress.steps - before.steps, progress.step_seconds - before.step_seconds
        if steps > 0 and seconds > 0:
            slow = rules.slowdown
            self.pace.add(
                Slice(seconds, steps, steps / seconds), slow.for_s, 1 / slow.factor, slow.for_s
            )
        evaluated_s = _evaluation_s(progress) - _evaluation_s(before)
        evaluated = evaluated_s > EVALUATION_SHARE * (now - since)
        if isinstance(busy, str):
            self.busy.break_off()
        elif not (evaluated or progress.evaluating or before.evaluating):
            drop = rules.utilization_drop
            longest_s = max(drop.for_s, rules.low_utilization.for_s)
            self.busy.add(
                Slice(now - since, max(steps, 0), busy), drop.for_s, 1 - drop.by, longest_s
            )

    def observe_memory(self, now: float, pid: int, point: ProcessPoint, rules: Triggers) -> None:
        if self._warmup_left_s(rules) > 0:
            return
        usage, for_s = point.usage, rules.memory_growth.for_s
        readings = {
            "gpu": (point.gpu_allocated_bytes, point.gpu_headroom_bytes),
            "host": (usage.private_bytes, usage.memory_headroom_bytes) if usage else (None, None),
        }
        self._growth = None
        for kind, (used, headroom) in readings.items():
            if used is None:
                continue
            series = self._memory[kind]
            series.append((now, used))
            while len(series) > 1 and now - series[1][0] >= for_s * memory.SCALES[-1]:
                series.popleft()
            if self._growth is None and (rate := memory.growth_rate(series, for_s)):
                left_s = None if headroom is None else headroom / rate
                if left_s is None or left_s < FAR_OFF_S:
                    self._growth = Growth(pid, kind, rate, used, left_s)

    def accept_as_normal(self) -> None:
        """Starts the baselines again, when the job's work has changed for good."""
        self.busy, self.pace = Series(), Series()

    def judge(self, rules: Triggers, stalled_s: float, silent_s: float) -> list[Judgement]:
        """In order of precedence. `silent_s` is the time since the agent last reported."""
        judges: dict[Trigger, tuple[Rule, Callable[[], Judgement]]] = {
            "hang": (rules.hang, lambda: self._hang(rules, stalled_s)),
            "utilization_drop": (rules.utilization_drop, lambda: self._drop(rules)),
            "low_utilization": (rules.low_utilization, lambda: self._low(rules)),
            "slowdown": (rules.slowdown, lambda: self._slowdown(rules)),
            "memory_growth": (rules.memory_growth, self._memory_growth),
        }
        left_s = self._warmup_left_s(rules) - silent_s
        if not self.progress.steps:
            not_yet = "no step has ended yet"
        else:
            not_yet = f"warming up for another {duration(left_s)}" if left_s > 0 else ""
        return [
            _state(trigger, "off", "disabled in the settings") if not rule.enabled
            else _state(trigger, "waiting", not_yet) if not_yet
            else judge()
            for trigger, (rule, judge) in judges.items()
        ]  # fmt: skip

    def _warmup_left_s(self, rules: Triggers) -> float:
        """From the agent's own counters, so that a restart of the daemon does not repeat it."""
        progress = self.progress
        if not progress.steps:
            return float("inf")
        age_s = progress.step_seconds + _evaluation_s(progress) + (progress.step_age_s or 0)
        return rules.warmup_s - age_s

    def _hang(self, rules: Triggers, stalled_s: float) -> Judgement:
        progress = self.progress
        usual_s = max(progress.step_quantiles_s.get("p50", 0.0), progress.recent_step_s or 0.0)
        limit_s = max(rules.hang.for_s, USUAL_STEPS_IN_A_HANG * usual_s)
        reason = f"no progress for {duration(stalled_s)}"
        if stalled_s < limit_s:
            return _state("hang", "ok", f"{reason}, and the limit is {duration(limit_s)}")
        return _state("hang", "firing", f"{reason} after step {self.progress.steps:,}", stalled_s)

    def _low(self, rules: Triggers) -> Judgement:
        if isinstance(self._utilization, str):
            return _state("low_utilization", "waiting", self._utilization)
        rule = rules.low_utilization
        return _against(
            "low_utilization", self.busy, rule.below, rule.for_s,
            lambda rate: f"GPU utilization is {rate:.0%}, against a floor of {rule.below:.0%}",
        )  # fmt: skip

    def _drop(self, rules: Triggers) -> Judgement:
        rule, baseline = rules.utilization_drop, self.busy.baseline
        if isinstance(self._utilization, str):
            return _state("utilization_drop", "waiting", self._utilization)
        if baseline is None:
            return _state("utilization_drop", "waiting", "no baseline yet")
        return _against(
            "utilization_drop", self.busy, baseline * (1 - rule.by), rule.for_s,
            lambda rate: f"GPU utilization is {rate:.0%}, against a usual {baseline:.0%}",
        )  # fmt: skip

    def _slowdown(self, rules: Triggers) -> Judgement:
        rule, baseline = rules.slowdown, self.pace.baseline
        if baseline is None:
            return _state("slowdown", "waiting", "no baseline yet")
        usual = duration(1 / baseline)
        return _against(
            "slowdown", self.pace, baseline / rule.factor, rule.for_s,
            lambda rate: f"a step takes {duration(1 / rate)}, against a usual {usual}",
        )  # fmt: skip

    def _memory_growth(self) -> Judgement:
        if (growth := self._growth) is None:
            return _state("memory_growth", "ok", "no steady growth")
        where = "GPU" if growth.memory == "gpu" else "host"
        reason = f"{where} memory grows by {size(growth.bytes_per_second * 60)} a minute"
        if growth.seconds_left is not None:
            reason += f", and runs out in {duration(growth.seconds_left)}"
        return Judgement(TriggerState("memory_growth", "firing", reason), growth=growth)


def _against(
    trigger: Trigger, series: Series, threshold: float, for_s: float, say: Callable[[float], str]
) -> Judgement:
    if low := stayed_below(series.slices, threshold, for_s):
        return _state(
            trigger, "firing", f"{say(mean(low))}, over {duration(span_s(low))}", span_s(low)
        )
    if (latest := window(series.slices, for_s)) is None:
        return _state(trigger, "waiting", f"needs {duration(for_s)} and three steps of readings")
    if mean(latest) < threshold:
        return _state(trigger, "pending", f"{say(mean(latest))}, but not yet for {duration(for_s)}")
    return _state(trigger, "ok", say(mean(latest)))


def _state(trigger: Trigger, state: State, reason: str, window_s: float | None = None) -> Judgement:
    return Judgement(TriggerState(trigger, state, reason), window_s)


def _evaluation_s(progress: Progress) -> float:
    return progress.phase_seconds.get("evaluation", 0.0)
