"""Captures for alerts: one for each firing, however often it is sent, and across restarts."""

import logging

import msgspec

from underrun.daemon.registry import LocalJob
from underrun.daemon.state import State
from underrun.errors import UnderrunError
from underrun.records.captures import Capture
from underrun.records.cluster import Alarm
from underrun.records.messages import CaptureOptions

log = logging.getLogger(__name__)

STATE_FILE = "alerts.json"
MAX_REMEMBERED = 4096
"""Those that were sent least recently are forgotten first."""


class Alerts:
    def __init__(self, state: State) -> None:
        self._state = state
        self._captured: dict[str, str] = {}
        """The capture's id, by the alert's key and the job's id."""
        state.captures.listeners.append(self._settle)

    async def load(self) -> None:
        try:
            stored = await self._state.storage.load_state(STATE_FILE)
            self._captured = msgspec.json.decode(stored or b"{}", type=dict[str, str])
        except (UnderrunError, ValueError) as error:
            log.warning("Alerts that still fire may capture again: %s", error)

    def why_blocked(self, local: LocalJob, alarm: Alarm) -> str | None:
        """Why the job may not be captured for these alerts now."""
        names = _names(local, alarm)
        for name in self._captured.keys() & names:
            self._captured[name] = self._captured.pop(name)
        if names and all(name in self._captured for name in names):
            return f"this alert has its capture, {self._captured[names[0]]}"
        return self._state.episodes.why_blocked(local, "alert")

    def captured(self, local: LocalJob) -> dict[str, str]:
        """The job's captures, by the keys of their alerts."""
        end = f" {local.job.id}"
        return {n.removesuffix(end): id_ for n, id_ in self._captured.items() if n.endswith(end)}

    def capture(self, local: LocalJob, alarm: Alarm, reason: str, options: CaptureOptions) -> str:
        """Ask `why_blocked` first."""
        capture_id = self._state.episodes.capture(local, "alert", reason, options)
        for name in _names(local, alarm):
            self._captured.setdefault(name, capture_id)
        self._captured = dict(list(self._captured.items())[-MAX_REMEMBERED:])
        return capture_id

    def _settle(self, capture: Capture) -> None:
        if capture.trigger != "alert":
            return
        if capture.state == "failed":  # The alert's next repeat tries again.
            self._captured = {
                name: id_ for name, id_ in self._captured.items() if id_ != capture.id
            }
        under_way = self._state.captures.is_under_way
        done = {name: id_ for name, id_ in self._captured.items() if not under_way(id_)}
        data = msgspec.json.encode(done)
        self._state.storage.change_later(lambda store: store.save_state(STATE_FILE, data))


def _names(local: LocalJob, alarm: Alarm) -> list[str]:
    job_id = local.job.id
    return [f"{key} {job_id}" for key in alarm.keys]
