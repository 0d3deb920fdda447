"""Which firings become captures: one for each episode, within cooldown and budget."""

from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from underrun.records import Record
from underrun.records.captures import Trigger
from underrun.records.causes import Cause
from underrun.records.jobs import Job
from underrun.settings.schema import Triggers
from underrun.text import duration

Family = Literal["speed", "hang", "memory_growth"]
"""Each has its own episodes and cooldown, so that a slow job's hang is still captured."""

BUDGET_PERIOD_S = 3600.0
MAX_DOUBLINGS = 5
RETRY_AFTER_S = 5.0


def family(trigger: Trigger) -> Family:
    return trigger if trigger == "hang" or trigger == "memory_growth" else "speed"


class Entry(Record, frozen=True):
    """An unasked capture. The ledger of these is stored, so that it holds across restarts."""

    at: float
    owner: str
    job_id: str
    family: Family
    cause: Cause | None = None
    """`None` while it is recording."""
    repeats: int = 0
    """How many captures in a row before it had the same verdict."""


@dataclass
class Episode:
    """From a trigger's firing until the job has been well for as long as it took to fire."""

    triggers: set[Trigger]
    began_at: float
    seen_at: float
    calm_s: float
    capture_id: str | None = None
    failures: int = 0
    retry_at: float = 0.0

    def takes_in(self, trigger: Trigger, now: float, window_s: float) -> bool:
        """A trigger that first fires long after the others tells of new trouble."""
        known = trigger in self.triggers
        self.triggers.add(trigger)
        return known or now - self.began_at < 2 * window_s

    def failed(self, now: float) -> None:
        self.capture_id = None
        self.retry_at = now + RETRY_AFTER_S * 4 ** min(self.failures, MAX_DOUBLINGS)
        self.failures += 1

    def holds_back(self, now: float) -> str | None:
        if self.capture_id:
            return f"this episode has its capture, {self.capture_id}"
        if now < self.retry_at:
            return f"its capture failed, and is tried again in {duration(self.retry_at - now)}"
        return None


class Ledger:
    def __init__(self, entries: list[Entry], now: float) -> None:
        # An entry from the future means that the clock was set back.
        self.entries = [replace(entry, at=min(entry.at, now)) for entry in entries if entry.cause]

    def holds_back(self, job: Job, trigger: Trigger, now: float, rules: Triggers) -> str | None:
        """Why the job may not be captured unasked now."""
        if rules.observe_only:
            return "observe_only is set"
        if (left_s := self.cooldown_left_s(job, trigger, now, rules)) > 0:
            return f"cooling down for another {duration(left_s)}"
        owners = [entry.owner for entry in self.entries if now - entry.at < BUDGET_PERIOD_S]
        if len(owners) >= rules.budget.per_node:
            return f"the node's budget of {rules.budget.per_node} captures an hour is spent"
        if owners.count(job.owner) >= rules.budget.per_owner:
            return f"its owner's budget of {rules.budget.per_owner} captures an hour is spent"
        return None

    def cooldown_left_s(self, job: Job, trigger: Trigger, now: float, rules: Triggers) -> float:
        if (last := self._last(job, trigger)) is None:
            return 0.0
        return last.at + rules.cooldown_s * 2.0 ** min(last.repeats, MAX_DOUBLINGS) - now

    def reserve(self, job: Job, trigger: Trigger, now: float, rules: Triggers) -> Entry:
        keep_s = max(BUDGET_PERIOD_S, 2 * rules.cooldown_s * 2**MAX_DOUBLINGS)
        self.entries = [e for e in self.entries if now - e.at < keep_s or e.cause is None]
        self.entries.append(Entry(now, job.owner, job.id, family(trigger)))
        return self.entries[-1]

    def settle(self, entry: Entry, cause: Cause | None) -> None:
        """With no cause the capture failed, and spends nothing."""
        self.entries.remove(entry)
        if cause is not None:
            last = self._last_like(entry)
            repeats = last.repeats + 1 if last and last.cause == cause else 0
            self.entries.append(replace(entry, cause=cause, repeats=repeats))

    def _last(self, job: Job, trigger: Trigger) -> Entry | None:
        return self._last_like(Entry(0.0, job.owner, job.id, family(trigger)))

    def _last_like(self, entry: Entry) -> Entry | None:
        key = (entry.owner, entry.job_id, entry.family)
        return next(
            (e for e in reversed(self.entries) if (e.owner, e.job_id, e.family) == key), None
        )
