"""Posts each verdict to a URL, and tries again while the receiver is down."""

import asyncio
import logging
from collections.abc import Callable

import aiohttp
import msgspec

from underrun.daemon.state import State
from underrun.errors import UsageError
from underrun.records.captures import Capture, Verdict
from underrun.settings import Settings, schema, values
from underrun.settings.files import MAX_TOKEN_FILE_BYTES, read_text
from underrun.text import printable

log = logging.getLogger(__name__)

DELAYS_S = (0, 1, 4, 15, 60, 240, 600)
"""Before each attempt."""
TIMEOUT_S = 10.0
MAX_PENDING = 100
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


class Webhook:
    def __init__(self, state: State, url: str | None) -> None:
        self.url = url
        self.parts: set[str] = set()
        """Captures under way that are one node's part of a job's. Only the whole is told."""
        self._state = state
        self._pending: set[asyncio.Task[None]] = set()
        state.captures.listeners.append(self.tell)

    def tell(self, capture: Capture) -> None:
        if capture.id in self.parts:
            self.parts.remove(capture.id)
        elif self.url and capture.verdict:
            if len(self._pending) >= MAX_PENDING:
                log.error("The webhook is %d behind, so it skips %s", MAX_PENDING, capture.id)
                return
            settings = self._state.settings
            link = report_url(settings, self._state.listen, capture)
            body = msgspec.json.encode(
                _FORMS[settings.webhook.format](capture, capture.verdict, link)
            )
            task = asyncio.create_task(self._deliver(capture.id, body))
            self._pending.add(task)
            task.add_done_callback(self._pending.discard)

    async def close(self) -> None:
        for task in self._pending:
            task.cancel()
        await asyncio.gather(*self._pending, return_exceptions=True)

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


def report_url(settings: Settings, listen: str, capture: Capture) -> str | None:
    """`None` while no token is set, as reports are not served then."""
    if settings.auth == schema.Auth():
        return None
    host, _, port = listen.rpartition(":")
    host = "{node}" if host in ("0.0.0.0", "[::]") else host
    base = settings.external_url or f"http{'s' if settings.tls.cert_file else ''}://{host}:{port}"
    return f"{base.replace('{node}', capture.node).rstrip('/')}/captures/{capture.id}"


async def _post(url: str, body: bytes) -> int:
    headers, timeout = {"Content-Type": "application/json"}, aiohttp.ClientTimeout(TIMEOUT_S)
    async with (
        aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
        session.post(url, data=body, headers=headers, allow_redirects=False) as response,
    ):
        return response.status


def json_form(capture: Capture, verdict: Verdict, link: str | None) -> dict[str, object]:
    shown = ("id", "trigger", "reason", "created_at", "node", "job")
    return {name: getattr(capture, name) for name in shown} | {
        "verdict": verdict,
        "report_url": link,
    }


def slack_form(capture: Capture, verdict: Verdict, link: str | None) -> dict[str, object]:
    job = capture.job
    owner = job.user or job.namespace or job.owner
    lines = [
        f"*{verdict.cause}*: job {_escape(job.id)} of {_escape(owner)}, "
        f"on {_escape(verdict.node or capture.node)} ({capture.trigger})",
        _escape(verdict.summary),
        _escape(verdict.advice),
        f"<{_escape(link)}|Open the report>" if link else f"`underrun show {capture.id}`",
    ]
    return {"text": "\n".join(filter(None, lines))}


def _escape(text: str) -> str:
    """Slack takes what is in angle brackets as a link or a mention."""
    return printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


_FORMS: dict[str, Callable[[Capture, Verdict, str | None], object]] = {
    "json": json_form,
    "slack": slack_form,
}
