"""Which daemons hold a job or a GPU.

An address comes only from Prometheus' list of targets or from the settings. What an alert or a
series says merely chooses among them.
"""

import asyncio
import logging
from functools import cached_property
from urllib.parse import urlencode, urlsplit

import msgspec

from underrun.gateway.http_client import Failure, HttpClient
from underrun.records.messages import Target
from underrun.settings.gateway import GatewaySettings
from underrun.web import tls
from underrun.web.server import Refusal

log = logging.getLogger(__name__)

TIMEOUT_S = 10.0
MAX_ANSWER_BYTES = 256 * 2**20
"""The list of targets has those of every exporter, each with all its discovered labels."""
LOOKBACK = "1h"
"""A node that has died is no longer scraped, and is the one that a verdict most needs to name."""


class _Labels(msgspec.Struct, frozen=True):
    """The two by which Prometheus ties a series to its target."""

    job: str = ""
    instance: str = ""


class _Series(msgspec.Struct):
    """A result of a query."""

    metric: _Labels


class _Scraped(msgspec.Struct, rename="camel"):
    """One of Prometheus' targets."""

    labels: _Labels
    scrape_url: str


class _Lists(msgspec.Struct, rename="camel"):
    """The `data` of Prometheus' answers."""

    result: tuple[_Series, ...] = ()
    active_targets: tuple[_Scraped, ...] = ()


class _Response(msgspec.Struct):
    """The envelope of each answer."""

    data: _Lists


def client_for_prometheus(settings: GatewaySettings) -> HttpClient:
    prometheus = settings.prometheus
    context = tls.for_client(prometheus.ca_file)
    return HttpClient(prometheus.token_file, context, TIMEOUT_S, MAX_ANSWER_BYTES)


class Directory:
    """Finds daemons for one request, during which it reads the list of targets once."""

    def __init__(self, settings: GatewaySettings, client: HttpClient) -> None:
        self._settings, self._client = settings, client
        self._targets: dict[_Labels, str] | None = None
        self._reading = asyncio.Lock()
        self._down: Failure | None = None

    async def locate(self, target: Target, instance: str | None = None) -> tuple[str, ...]:
        """The daemons' URLs. Where Prometheus cannot say, those of the settings."""
        if self._settings.prometheus.url and not self._down:
            try:
                if found := await self._ask_prometheus(target, instance):
                    return tuple(found)
            except Failure as failure:
                log.warning("Prometheus: %s", failure)
                self._down = failure
        if self._down and not self._settings.daemons.hosts:
            raise Refusal(503, f"Check prometheus.url. Prometheus: {self._down}")
        return self._listed.get(instance, ())

    @cached_property
    def _listed(self) -> dict[str | None, tuple[str, ...]]:
        """The URLs of the settings: each under its `instance` label, and all under `None`."""
        urls = self._settings.daemons.urls
        return {None: tuple(urls), **{urlsplit(url).netloc: (url,) for url in urls}}

    async def _ask_prometheus(self, target: Target, instance: str | None) -> list[str]:
        question = query(target, instance=instance, job=self._settings.prometheus.job)
        if not (series := (await self._get("query", query=question)).result):
            return []
        async with self._reading:
            if self._targets is None:
                listed = (await self._get("targets", state="active")).active_targets
                self._targets = {scraped.labels: scraped.scrape_url for scraped in listed}
        found = (self._targets.get(one.metric) for one in series)
        return sorted({self._base(url) for url in found if url})

    def _base(self, scrape_url: str) -> str:
        parts = urlsplit(scrape_url)
        return f"{'https' if self._settings.daemons.use_tls else parts.scheme}://{parts.netloc}"

    async def _get(self, route: str, **parameters: str) -> _Lists:
        base = (self._settings.prometheus.url or "").rstrip("/")
        url = f"{base}/api/v1/{route}?{urlencode(parameters)}"
        return (await self._client.ask(url, _Response)).data


def query(target: Target, **labels: str | None) -> str:
    if target.job is not None:
        name, labels["job_id"] = "underrun_job_info", target.job
    else:
        name, labels["gpu" if is_index(target) else "uuid"] = "underrun_gpu_up", target.gpu
    matchers = ",".join(f"{key}={_quote(text)}" for key, text in labels.items() if text is not None)
    return f"group by (job, instance) (last_over_time({name}{{{matchers}}}[{LOOKBACK}]))"


def is_index(target: Target) -> bool:
    """Every node has a GPU 0."""
    return target.gpu is not None and target.gpu.isdecimal()


def _quote(text: str) -> str:
    """Every byte but letters and digits is escaped, so no text can end the string."""
    escaped = (chr(b) if bytes([b]).isalnum() else f"\\x{b:02x}" for b in text.encode())
    return f'"{"".join(escaped)}"'
