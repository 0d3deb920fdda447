"""The cause to which each job's idle time is charged: a verdict's, while that still holds."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from underrun.daemon.registry import LocalJob, Registry
from underrun.daemon.storage import Storage
from underrun.errors import UnderrunError
from underrun.monitor.settings import Settings
from underrun.records import Record
from underrun.records.captures import Capture
from underrun.records.causes import Cause
from underrun.triggers.base import SPEED
from underrun.triggers.window import mean, window

log = logging.getLogger(__name__)

STATE_FILE = "causes.json"
UNCONFIRMED_S = 15 * 60.0
"""How long a cause lasts with no episode or cooldown to back it, or with its job away."""
RECOVERED_SHARE = 0.8
"""A job whose steps take less than this share of their time at the verdict has recovered."""


class Finding(Record, frozen=True):
    """A verdict's cause, as it is stored."""

    job_id: str
    processes: frozenset[tuple[int, int]]
    """Their pids and start times, since a job that is run again may have the same id."""
    cause: Cause
    is_stall: bool
    """It explains why no step ends. Otherwise it explains why steps are slow."""
    step_s: float | None


@dataclass
class _Held:
    """A finding, and times on this daemon's monotonic clock."""

    finding: Finding
    since: float = field(default_factory=time.monotonic)
    confirmed_at: float = field(default_factory=time.monotonic)


class Causes:
    def __init__(self, settings: Callable[[], Settings], registry: Registry, storage: Storage):
        self._settings, self._registry, self._storage = settings, registry, storage
        self._held: dict[tuple[str, bool], _Held] = {}
        """By the job's id and `is_stall`. A stall covers the other kind until it ends."""

    async def load(self) -> None:
        try:
            stored = await self._storage.load_state(STATE_FILE)
            findings = msgspec.json.decode(stored or b"[]", type=list[Finding])
        except (UnderrunError, ValueError) as error:
            log.warning("Running jobs have no cause until their next capture: %s", error)
            return
        for finding in findings:
            self._held.setdefault((finding.job_id, finding.is_stall), _Held(finding))

    def take_capture(self, capture: Capture) -> None:
        local = self._registry.jobs.get(capture.job.id)
        if not (local and capture.verdict):
            return
        pids = {process.pid for process in local.processes}
        # One rank that was picked by hand may only be waiting for another.
        if pids.issubset(capture.pids) or (capture.trigger != "manual" and pids & {*capture.pids}):
            self.take_verdict(local, capture.verdict.cause, is_stall=capture.trigger == "hang")

    def take_verdict(self, local: LocalJob, cause: Cause, is_stall: bool = False) -> None:
        if cause in ("memory_growth", "inconclusive"):  # Neither says why a GPU idles.
            return
        key = job_id, is_stall = local.job.id, is_stall or cause == "hang"
        if cause == "healthy":
            self._held.pop(key, None)
        else:
            step_s = self._step_s(local) or max(p.usual_step_s or 0.0 for p in local.processes)
            finding = Finding(job_id, _identities(local), cause, is_stall, step_s or None)
            self._held[key] = _Held(finding)
        self._save()
        self._show(local)

    def end_of_slowness(self, local: LocalJob) -> None:
        if self._held.pop((local.job.id, False), None):
            self._save()

    def review(self, local: LocalJob, stalled_s: float | None, cooling_down: bool) -> None:
        """Call every cycle. `stalled_s` is the longest stall among its ranks, if that is known."""
        for held in self._of(local):
            if not self._still_holds(held, local, stalled_s, cooling_down):
                del self._held[held.finding.job_id, held.finding.is_stall]
                self._save()
        self._show(local)

    def _still_holds(
        self, held: _Held, local: LocalJob, stalled_s: float | None, cooling_down: bool
    ) -> bool:
        now, finding = time.monotonic(), held.finding
        if finding.is_stall:
            held.confirmed_at = now
            return stalled_s is None or stalled_s >= now - held.since
        if SPEED in local.episodes:
            held.confirmed_at = now
            return True
        step_s = self._step_s(local)
        if step_s and finding.step_s and step_s < RECOVERED_SHARE * finding.step_s:
            return False
        return cooling_down or now - held.confirmed_at < UNCONFIRMED_S

    def _step_s(self, local: LocalJob) -> float | None:
        """The mean step of the latest window, or the last few steps if those were slower."""
        for_s = self._settings().triggers.slowdown.for_s
        return max(
            (
                max(1 / mean(latest), process.usual_step_s or 0.0)
                for process in local.processes
                if (latest := window(process.watch.step_rate.slices, for_s))
            ),
            default=None,
        )

    def _of(self, local: LocalJob) -> list[_Held]:
        """The findings about the processes that it has now, the stall first."""
        job_id = local.job.id
        found = filter(None, (self._held.get((job_id, stall)) for stall in (True, False)))
        return [held for held in found if held.finding.processes & _identities(local)]

    def _show(self, local: LocalJob) -> None:
        local.cause = next((held.finding.cause for held in self._of(local)), None)

    def _save(self) -> None:
        jobs, now = self._registry.jobs, time.monotonic()
        self._held = {
            key: held
            for key, held in self._held.items()
            if held.finding.job_id in jobs or now - held.confirmed_at < UNCONFIRMED_S
        }
        data = msgspec.json.encode([held.finding for held in self._held.values()])
        self._storage.change_later(lambda store: store.save_state(STATE_FILE, data))


def _identities(local: LocalJob) -> frozenset[tuple[int, int]]:
    return frozenset((process.pid, process.peer.start_ticks) for process in local.processes)
