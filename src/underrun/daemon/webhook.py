"""Posts each verdict to a URL, and tries again while the receiver is down."""

import asyncio
import html
import logging

import aiohttp
import msgspec

from underrun.errors import UsageError
from underrun.monitor.core import Monitor
from underrun.records.captures import Capture, Verdict
from underrun.settings import schema, values
from underrun.settings.files import MAX_TOKEN_FILE_BYTES, read_text
from underrun.text import printable

log = logging.getLogger(__name__)

DELAYS_S = (0, 1, 4, 15, 60, 240, 600)
"""Before each attempt."""
TIMEOUT_S = 10.0
MAX_PENDING = 100
JSON_FIELDS = ("id", "trigger", "reason", "created_at", "node", "job", "verdict")
_WORTH_RETRYING = (408, 429)
"""Beside the server's own errors."""


def read_url(webhook: schema.WebhookSettings) -> str | None:
    """Raises `UsageError`. The URL is often a secret, so no message or log shows it."""
    if webhook.url_file is None:
        return webhook.url
    try:
        return values.url(read_text(webhook.url_file, "URL file", MAX_TOKEN_FILE_BYTES).strip())
    except ValueError as expected:
        name = printable(str(webhook.url_file))
        raise UsageError(f"The URL file {name} should hold only {expected}.") from None


class WebhookSender:
    """Listens for captures, and keeps a task for each post that is not yet delivered."""

    def __init__(self, monitor: Monitor, url: str | None) -> None:
        self.url = url
        self.parts: set[str] = set()
        """Captures under way that are one node's part of a job's. Only the whole is posted."""
        self.pending: set[asyncio.Task[None]] = set()
        self._monitor = monitor
        monitor.captures.listeners.append(self.post)

    def post(self, capture: Capture) -> None:
        if capture.id in self.parts:
            self.parts.remove(capture.id)
        elif self.url and capture.verdict:
            if len(self.pending) >= MAX_PENDING:
                log.error("The webhook is %d behind, so it skips %s", MAX_PENDING, capture.id)
                return
            link = report_url(self._monitor, capture)
            body = {name: getattr(capture, name) for name in JSON_FIELDS} | {"report_url": link}
            if self._monitor.settings.webhook.format == "slack":
                body = slack_form(capture, capture.verdict, link)
            task = asyncio.create_task(self._deliver(capture.id, msgspec.json.encode(body)))
            self.pending.add(task)
            task.add_done_callback(self.pending.discard)

    async def _deliver(self, capture_id: str, body: bytes) -> None:
        for delay_s in DELAYS_S:
            await asyncio.sleep(delay_s)
            if self.url is None:
                return
            try:
                status = await _post(self.url, body)
            except (aiohttp.ClientError, OSError, ValueError, asyncio.TimeoutError) as error:
                log.warning("The webhook for %s met %s", capture_id, type(error).__name__)
                continue
            if status < 300:
                return
            log.warning("The webhook for %s was answered with %d", capture_id, status)
            if status < 500 and status not in _WORTH_RETRYING:
                break
        log.error("The webhook for %s is given up. Check `webhook` in the settings", capture_id)


def report_url(monitor: Monitor, capture: Capture) -> str | None:
    """`None` while no token is set, as reports are not served then."""
    if (settings := monitor.settings).auth == schema.Auth():
        return None
    host, _, port = monitor.listen.rpartition(":")
    host = "{node}" if host in ("0.0.0.0", "[::]") else host
    base = settings.external_url or f"http{'s' if settings.tls.cert_file else ''}://{host}:{port}"
    return f"{base.replace('{node}', capture.node).rstrip('/')}/captures/{capture.id}"


async def _post(url: str, body: bytes) -> int:
    headers, timeout = {"Content-Type": "application/json"}, aiohttp.ClientTimeout(TIMEOUT_S)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout, trust_env=True) as session:
        return (await session.post(url, data=body, allow_redirects=False)).status


def slack_form(capture: Capture, verdict: Verdict, link: str | None) -> dict[str, object]:
    job = capture.job
    owner, node = job.user or job.namespace or job.owner, verdict.node or capture.node
    heading = f"*{verdict.cause}*: job {job.id} of {owner}, on {node} ({capture.trigger})"
    lines = [_escape(line) for line in (heading, verdict.summary, verdict.advice) if line]
    lines.append(f"<{_escape(link)}|Open the report>" if link else f"`underrun show {capture.id}`")
    return {"text": "\n".join(lines)}


def _escape(text: str) -> str:
    """Slack takes what is in angle brackets as a link or a mention."""
    return html.escape(printable(text), quote=False)
