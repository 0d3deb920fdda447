"""Charges the steps before a capture to the causes that the flight recorder can tell."""

from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from underrun.analysis.attribution.trace import MENTION_SHARE
from underrun.analysis.evidence import lines
from underrun.analysis.evidence.history import RecordingView
from underrun.analysis.intervals import Floats, Ints
from underrun.analysis.rules import REMARKS, RULES, cpu_shortage
from underrun.analysis.rules.base import MAIN_SHARE, found, with_measurements
from underrun.records.causes import CAUSES, Cause
from underrun.records.findings import Finding

COLUMNS = {cause: rule.column for cause, rule in RULES.items() if rule.column}
"""The causes that the agent times, with their columns."""
# A cause explains a slowdown if it is this much of the time that was added.
_SLOWDOWN_SHARE = 1 / 3
_HIT_SHARE = 0.25
_MOST_ONE_OFFS = 4
_STEADY_SHARE = 0.8


class HistoryAccount:
    """What held up the steps of one window, and all else that the history says to a verdict."""

    def __init__(self, history: RecordingView) -> None:
        self.history = history
        self.spent = dict(history.spent)
        """In each step, by cause. With the time that samples charge to a line."""
        self.measured_stalls = self._find_stalls() if history.steps else ()
        """The one that grew comes first, or else the largest."""

    def _find_stalls(self) -> tuple[Finding, ...]:
        history, blamed, ranked = self.history, {}, []
        if slow := lines.find(history):
            cause = "checkpoint" if slow.is_saving(history) else "host"
            timed = self.spent.get(cause, np.zeros_like(slow.spent))
            self.spent[cause] = timed + slow.spent
            if slow.spent[history.window].sum() >= timed[history.window].sum():
                blamed[cause] = _at_a_line(history, slow, "code" if cause == "host" else None)
        for cause, all_times in self.spent.items():
            # In a trigger's window, even one stall is what set it off.
            times = all_times if history.context.window_s else _recurring(history, all_times)
            if (ratio := _ratio(history, cause, times)) >= MENTION_SHARE:
                finding = blamed.get(cause) or RULES[cause].measure_history(history)
                added_s = _added_s(history, times, ratio)
                finding = with_measurements(finding, grew=added_s > 0, **_pattern(history, times))
                ranked.append((-added_s, -ratio, _charged(history, finding, cause, ratio)))
        return tuple(finding for *_, finding in sorted(ranked, key=lambda item: item[:2]))

    def clarity(self) -> tuple[bool, float]:
        """Sorts windows by how far their main stall stands out."""
        main = next((f for f in self.measured_stalls[:1] if f.ratio >= MAIN_SHARE), None)
        return (main.measurements["grew"], main.ratio) if main else (False, 0.0)

    @cached_property
    def stalls(self) -> tuple[Finding, ...]:
        """Waiting for a core stretches every line and stall, so it comes before them."""
        shortage = next((r for r in self.remarks if r.variant == "cpu_shortage"), None)
        if not (shortage and (ratio := cpu_shortage.slowdown_ratio(self.history))):
            return self.measured_stalls
        waiting = _charged(self.history, with_measurements(shortage, grew=True), "host", ratio)
        return waiting, *(stall for stall in self.measured_stalls if stall.cause != "host")

    @cached_property
    def remarks(self) -> list[Finding]:
        results = ((name, RULES[name].find(self.history)) for name in REMARKS)
        return [replace(f, variant=name, source="node") for name, f in results if f]

    @cached_property
    def conclusive(self) -> Finding | None:
        """What explains the capture by itself, such as a hang."""
        results = ((cause, RULES[cause].find(self.history)) for cause in CAUSES)
        return next((replace(f, cause=cause, source="history") for cause, f in results if f), None)

    def without_stall(self, cause: Cause, variant: str) -> Finding:
        """The window's own measurements, for a verdict that names no stall."""
        history = self.history
        finding = found(
            variant,
            cause=cause,
            window_steps=history.steps,
            traced_steps=history.traced_steps,
            utilization_ratio=history.utilization,
            uses_cuda=history.uses_cuda,
            has_workers=history.has_workers,
            **_pace(history),
        )
        return replace(finding, source="history")

    def add_locations(self, finding: Finding) -> Finding:
        """A trace's finding, with the line and the loader that only the history knows."""
        history = self.history
        if finding.cause == "host" and (line := lines.line_for(history, finding.ratio)):
            finding = replace(finding, site=line)
            return with_measurements(finding, **lines.library_call(history, line))
        stall = next((s for s in self.measured_stalls if s.cause == finding.cause), None)
        if stall and finding.cause == "input":
            kept = {k: v for k, v in finding.measurements.items() if k != "should_pin"}
            kept |= stall.measurements
            finding = replace(finding, variant=stall.variant, measurements=kept)
        site = stall.site if stall else history.site(finding.cause)
        return replace(finding, site=site or finding.site)


def _at_a_line(history: RecordingView, slow: lines.SlowLine, variant: str | None) -> Finding:
    """A line that waits for a collective's handle was in the samples before a slowdown too."""
    usual = history.samples_in(history.before)
    at_the_line = sum(sample.line == slow.line for sample in usual)
    return found(
        variant,
        slow.line,
        in_every_step=(slow.spent[history.window] > 0).mean() >= _STEADY_SHARE,
        waited_elsewhere=at_the_line <= sum(sample.activity == "collective" for sample in usual),
        **lines.library_call(history, slow.line),
    )


def _charged(history: RecordingView, finding: Finding, cause: Cause, ratio: float) -> Finding:
    return replace(
        with_measurements(finding, **_pace(history)),
        cause=cause,
        time_us=round(1e6 * ratio * history.window_s, 3),
        ratio=round(ratio, 4),
        source=finding.source or "history",
        phase="training",
    )


def _pace(history: RecordingView) -> dict[str, Any]:
    return {"window_s": history.window_s, "step_s": history.step_s, "usual_step_s": history.usual_s}


def _added_s(history: RecordingView, times: Floats, ratio: float) -> float:
    """What a cause has added to a step, if that explains why the job slowed down. Else 0."""
    if not history.usual_s or ratio < MAIN_SHARE:
        return 0.0
    added_s = ratio * history.step_s - float(times[history.before].mean())
    return added_s if added_s >= _SLOWDOWN_SHARE * (history.step_s - history.usual_s) else 0.0


def _ratio(history: RecordingView, cause: Cause, times: Floats) -> float:
    ratio = float(times[history.window].sum()) / history.window_s
    # The GPU works through its queue while the host is away, and only idle time is lost.
    busy = history.utilization if history.uses_cuda else None
    if busy is not None and (cause == "host" or not history.usual_s):
        return min(ratio, 1 - busy)
    return ratio


def _hits(history: RecordingView, times: Floats) -> Ints:
    """The steps of the window that hold most of a cause's time, without the noise of the rest."""
    own = times * history.window
    typical_s = (own**2).sum() / (own.sum() or 1)  # The stall that the average second is lost in.
    return np.flatnonzero((own > 0) & (own >= _HIT_SHARE * typical_s))


def _recurring(history: RecordingView, times: Floats) -> Floats:
    """Less what happened once or is over, like the compiling at a job's start."""
    times, last = times.copy(), np.flatnonzero(history.window)[-1]
    for _ in range(_MOST_ONE_OFFS):
        hits = _hits(history, times)
        if len(hits) > 1 and last - hits[-1] <= 2 * np.diff(hits).max():
            return times
        times[hits] = 0
    return np.zeros_like(times)


def _pattern(history: RecordingView, times: Floats) -> dict[str, Any]:
    hits, own = _hits(history, times), times[history.window]
    every = np.median(np.diff(hits)) if len(hits) > 1 else None
    return {"stalls": len(hits), "every_steps": every, "longest_s": own.max(), "mean_s": own.mean()}
