"""Alertmanager's and Grafana's webhooks, which have the same form."""

import hashlib
import logging
from collections.abc import Iterable, Sequence

import msgspec
from aiohttp import web

from underrun.records import Record
from underrun.records.cluster import MAX_ALERT_KEYS, JobAlerts, Outcome
from underrun.records.messages import Target
from underrun.text import printable
from underrun.web.server import json_response

log = logging.getLogger(__name__)

MAX_LABEL_CHARACTERS = 256
MOST_LOGGED = 10
NO_MATCH = "no registered process matches it. Start jobs with `underrun run --`"


class Alert(Record, frozen=True, rename="camel"):
    """One alert, with the fields that say which job it is about and which firing it is."""

    status: str | None = None
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    starts_at: str = ""
    fingerprint: str = ""

    @property
    def name(self) -> str:
        return printable(self.labels.get("alertname", "unnamed")[:MAX_LABEL_CHARACTERS])

    @property
    def key(self) -> str:
        """The same each time that one firing is sent again."""
        identity = sorted(self.labels.items()), self.starts_at, self.fingerprint
        return hashlib.blake2s(msgspec.json.encode(identity), digest_size=8).hexdigest()

    @property
    def target(self) -> Target | None:
        """Only its most exact label counts: another node's GPU may have an index of ours."""
        for label in ("job_id", "uuid", "UUID", "gpu"):
            if value := self.labels.get(label):
                if len(value) > MAX_LABEL_CHARACTERS:
                    return None
                return Target(job=value) if label == "job_id" else Target(gpu=value)
        return None


class Notification(Record, frozen=True):
    """The body of a webhook."""

    alerts: list[Alert]
    status: str = "firing"

    def by_target(self) -> tuple[dict[Target, list[Alert]], list[Outcome]]:
        """The alerts to act on, and why the others are passed over."""
        grouped: dict[Target, list[Alert]] = {}
        passed = []
        for alert in self.alerts:
            if (alert.status or self.status) != "firing":
                passed.append(Outcome(alert.name, reason="it is not firing"))
            elif target := alert.target:
                grouped.setdefault(target, []).append(alert)
            else:
                passed.append(Outcome(alert.name, reason="it has no job_id, uuid or gpu label"))
        return grouped, passed


def alarm(alerts: Sequence[Alert]) -> JobAlerts:
    """The alerts of one job, as one reason to capture it."""
    newest = sorted(alerts, key=lambda alert: (alert.starts_at, alert.key), reverse=True)
    return JobAlerts(newest[0].name, tuple(alert.key for alert in newest[:MAX_ALERT_KEYS]))


def answer(outcomes: Iterable[Outcome], try_again: bool = False) -> web.Response:
    """Alertmanager sends the alerts again after a 5xx, which captures none of them twice."""
    distinct = list(dict.fromkeys(outcomes))
    for outcome in [outcome for outcome in distinct if outcome.reason][:MOST_LOGGED]:
        about = f" of job {outcome.job_id}" if outcome.job_id else ""
        log.info(printable(f"Alert {outcome.alert}{about} captures nothing: {outcome.reason}"))
    return json_response({"outcomes": distinct}, 503 if try_again else 200)
