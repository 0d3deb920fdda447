"""Captures for alerts: one for each firing, however often it is sent, and across restarts."""

from underrun.monitor.capture_request import CapturePlan
from underrun.monitor.core import Monitor
from underrun.monitor.registry import LocalJob
from underrun.records.captures import Capture
from underrun.records.cluster import JobAlerts

STATE_FILE = "alerts.json"
MAX_REMEMBERED = 4096
"""Those that were sent least recently are forgotten first."""


class Alerts:
    """Remembers which alerts have had their capture."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._captured: dict[str, str] = {}
        """The capture's id, by the alert's key and the job's id."""
        monitor.captures.listeners.append(self._on_capture)
        if_lost = "Alerts that still fire may capture again"
        monitor.storage.restore(STATE_FILE, dict[str, str], self._captured.update, if_lost)

    def why_blocked(self, local: LocalJob, alarm: JobAlerts) -> str | None:
        """Why the job may not be captured for these alerts now."""
        names = _names(local, alarm)
        for name in self._captured.keys() & names:
            self._captured[name] = self._captured.pop(name)
        if names and all(name in self._captured for name in names):
            return f"this alert has its capture, {self._captured[names[0]]}"
        return self._monitor.episodes.why_blocked(local, "alert")

    def captured(self, local: LocalJob) -> dict[str, str]:
        """The job's captures, by the keys of their alerts."""
        end = f" {local.job.id}"
        return {n.removesuffix(end): id_ for n, id_ in self._captured.items() if n.endswith(end)}

    def capture(self, local: LocalJob, alarm: JobAlerts, plan: CapturePlan) -> str:
        """Ask `why_blocked` first."""
        capture_id = self._monitor.episodes.capture(local, plan)
        for name in _names(local, alarm):
            self._captured.setdefault(name, capture_id)
        self._captured = dict(list(self._captured.items())[-MAX_REMEMBERED:])
        return capture_id

    def _on_capture(self, capture: Capture) -> None:
        if capture.trigger != "alert":
            return
        if capture.state == "failed":  # The alert's next repeat tries again.
            self._captured = {n: id_ for n, id_ in self._captured.items() if id_ != capture.id}
        under_way = self._monitor.captures.under_way
        done = {name: id_ for name, id_ in self._captured.items() if id_ not in under_way}
        self._monitor.storage.save_state(STATE_FILE, done)


def _names(local: LocalJob, alarm: JobAlerts) -> list[str]:
    return [f"{key} {local.job.id}" for key in alarm.keys]
