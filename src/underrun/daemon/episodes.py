"""Judges each job every cycle, and captures it unasked when policy allows."""

import logging
import time
from collections import Counter
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from underrun.daemon.captures import Captures
from underrun.daemon.causes import Causes
from underrun.daemon.registry import LocalJob, Process
from underrun.daemon.storage import Storage
from underrun.errors import UnderrunError
from underrun.monitor.settings import Settings
from underrun.records.captures import Capture, Trigger
from underrun.records.messages import CaptureOptions
from underrun.triggers.policy import Entry, Episode, Family, Ledger, family
from underrun.triggers.watch import Judgement

log = logging.getLogger(__name__)

LEDGER_FILE = "ledger.json"
_URGENCY = ("off", "waiting", "ok", "pending", "firing")


class Episodes:
    def __init__(
        self, settings: Callable[[], Settings], captures: Captures, causes: Causes, storage: Storage
    ) -> None:
        self.firings: Counter[Trigger] = Counter()
        self._settings, self._captures, self._storage = settings, captures, storage
        self._causes = causes
        # Wall time, to compare with an earlier daemon's, but immune to jumps from here on.
        self._epoch = time.time() - time.monotonic()
        self._ledger = Ledger([], self._now())
        self._unsettled: dict[str, tuple[Entry, LocalJob]] = {}
        self._loaded = False
        captures.listeners.append(self._settle)

    async def load(self) -> None:
        try:
            stored = await self._storage.load_state(LEDGER_FILE)
            entries = msgspec.json.decode(stored or b"[]", type=list[Entry])
        except (UnderrunError, msgspec.DecodeError) as error:
            log.warning("Cooldowns start afresh, as their record cannot be read: %s", error)
        else:
            self._ledger = Ledger(entries, self._now())
        self._loaded = True

    def review(self, local: LocalJob) -> None:
        rules, now = self._settings().triggers, self._now()
        stalled_s = _stalled_s(local.processes)
        by_process = [p.watch.judge(rules, stalled_s[p], p.silent_s) for p in local.processes]
        worst = [max(same, key=_urgency) for same in zip(*by_process, strict=True)]
        holds: dict[Family, str] = {}
        for judgement in worst:
            trigger = judgement.state.trigger
            if judgement.state.state == "firing":
                episode = self._episode_of(local, judgement)
                if family(trigger) not in holds:
                    holds[family(trigger)] = self._act(local, episode, judgement)
            if judgement.state.state in ("pending", "firing") and family(trigger) in local.episodes:
                local.episodes[family(trigger)].seen_at = now
        for name, episode in list(local.episodes.items()):
            if now - episode.seen_at > episode.calm_s and not local.capturing:
                log.info("Job %s is well again (%s)", local.job.id, name)
                del local.episodes[name]
                if name == "speed":
                    self._causes.end_of_slowness(local)
        longest_s = max((s for p, s in stalled_s.items() if p.progress.steps), default=None)
        cooling_down = self._ledger.cooldown_left_s(local.job, "slowdown", now, rules) > 0
        self._causes.review(local, longest_s, cooling_down)
        local.triggers = tuple(
            replace(state, reason=f"{state.reason}; {holds[family(state.trigger)]}")
            if state.state == "firing"
            else state
            for state in (judgement.state for judgement in worst)
        )

    def holds_back(self, local: LocalJob, trigger: Trigger) -> str | None:
        """Why the job may not be captured unasked now."""
        if local.capturing:
            return f"capture {local.capturing} is under way"
        if hang := self._storage.thread.hang:
            return hang.rstrip(".")
        if not self._loaded:
            return "the store is still opening"
        charged, rules = self._charged_as(local, trigger), self._settings().triggers
        return self._ledger.holds_back(local.job, charged, self._now(), rules)

    def capture(
        self,
        local: LocalJob,
        trigger: Trigger,
        reason: str,
        options: CaptureOptions,
        judgement: Judgement | None = None,
    ) -> str:
        """Starts a capture that spends cooldown and budget. Ask `holds_back` first."""
        capture_id = self._captures.start(
            local, local.processes, trigger, reason, options, judgement
        )
        charged, rules = self._charged_as(local, trigger), self._settings().triggers
        entry = self._ledger.reserve(local.job, charged, self._now(), rules)
        self._unsettled[capture_id] = entry, local
        return capture_id

    def _charged_as(self, local: LocalJob, trigger: Trigger) -> Trigger:
        """Whose cooldown applies. An alert may have any name, so the job's state decides."""
        if trigger != "alert":
            return trigger
        stalled_s = max(_stalled_s(local.processes).values(), default=0.0)
        return "hang" if stalled_s >= self._settings().triggers.hang.for_s else trigger

    def _episode_of(self, local: LocalJob, judgement: Judgement) -> Episode:
        state, now, name = judgement.state, self._now(), family(judgement.state.trigger)
        earlier = local.episodes.get(name)
        if earlier and earlier.takes_in(state.trigger, now, judgement.window_s or 0.0):
            return earlier
        self.firings[state.trigger] += 1
        held = self.holds_back(local, state.trigger)
        outcome = f" It is not captured now: {held}." if held else ""
        log.info("Job %s fires %s: %s.%s", local.job.id, state.trigger, state.reason, outcome)
        rules = self._settings().triggers
        calm_s = 0.0 if state.trigger == "hang" else getattr(rules, state.trigger).for_s
        fired = earlier.triggers if earlier else {state.trigger}
        local.episodes[name] = Episode(fired, began_at=now, seen_at=now, calm_s=calm_s)
        return local.episodes[name]

    def _act(self, local: LocalJob, episode: Episode, judgement: Judgement) -> str:
        """Captures the episode if it may, and says what became of it."""
        state = judgement.state
        if held := episode.holds_back(self._now()) or self.holds_back(local, state.trigger):
            return held
        capture_id = self.capture(local, state.trigger, state.reason, CaptureOptions(), judgement)
        episode.capture_id = capture_id
        return f"capturing it as {capture_id}"

    def _settle(self, capture: Capture) -> None:
        if capture.id not in self._unsettled:
            return
        entry, local = self._unsettled.pop(capture.id)
        cause = capture.verdict.cause if capture.verdict else None
        self._ledger.settle(entry, cause)
        episode = local.episodes.get(family(capture.trigger))
        if cause is None:
            if episode and episode.capture_id == capture.id:
                episode.failed(self._now())
            return
        if cause == "healthy" and capture.trigger in ("slowdown", "utilization_drop"):
            for process in local.processes:
                process.watch.accept_as_normal()
        ledger = msgspec.json.encode(self._ledger.entries)
        self._storage.change_later(lambda store: store.save_state(LEDGER_FILE, ledger))

    def _now(self) -> float:
        return self._epoch + time.monotonic()


def _stalled_s(processes: list[Process]) -> dict[Process, float]:
    """Ranks wait for each other, so none of them hangs while one validates or saves."""
    groups = {p: p.rendezvous if (p.report.world_size or 1) > 1 else p.pid for p in processes}
    least: dict[object, float] = {}
    for process, group in groups.items():
        if (stalled_s := process.current_progress().stalled_s) is not None:
            least[group] = min(stalled_s, least.get(group, stalled_s))
    return {process: least.get(group, 0.0) for process, group in groups.items()}


def _urgency(judgement: Judgement) -> int:
    return _URGENCY.index(judgement.state.state)
