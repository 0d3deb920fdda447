"""Answers a scrape, through a prometheus-client registry with a collector for each group."""

import gzip
import logging
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client import Metric as Family
from prometheus_client.exposition import choose_encoder, gzip_accepted

from underrun.metrics import dcgm, gpus, jobs, node
from underrun.metrics.model import MetricGroup
from underrun.rates import Rates
from underrun.records.snapshot import Snapshot

log = logging.getLogger(__name__)
_logged = Rates()

CATALOGUE: dict[str, tuple[MetricGroup[Any], ...]] = {
    "GPUs": (gpus.GPU, gpus.GPU_INFO),
    "MIG instances": (gpus.MIG, gpus.MIG_INFO),
    "Host": (node.HOST,),
    "Jobs": (jobs.JOB_INFO, jobs.JOB_GPU, jobs.JOB),
    "Processes": (jobs.PROGRESS, jobs.USAGE),
    "Daemon": (node.SOURCE, node.DAEMON),
}
"""In the order of a scrape and of the manual."""


class GroupCollector:
    """Collects one group from a snapshot. If that fails, it is left out, and logged hourly."""

    def __init__(self, group: MetricGroup[Any], snapshot: Snapshot) -> None:
        self._group, self._snapshot = group, snapshot

    def collect(self) -> list[Family]:
        try:
            return list(self._group.families(self._snapshot))
        except Exception:
            if _logged.allows(first := next(iter(self._group.metrics)), 1 / 3600, 1):
                log.exception("A bug keeps %s and the rest of its group out of the scrape", first)
            return []


def registry_of(snapshot: Snapshot, *, dcgm_names: bool = False) -> CollectorRegistry:
    registry = CollectorRegistry(support_collectors_without_names=True)
    for groups in (*CATALOGUE.values(), [dcgm.DCGM] if dcgm_names else []):
        for group in groups:
            registry.register(GroupCollector(group, snapshot))
    return registry


def respond(request: web.Request, registry: CollectorRegistry) -> web.Response:
    # The library's aiohttp handler compresses in the default executor, where it could wait for
    # ever behind reads of a stuck process's /proc files.
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    names = request.query.getall("name[]", [])
    body = encode(registry.restricted_registry(names) if names else registry)
    headers = {"Content-Type": content_type}
    if gzip_accepted(request.headers.get("Accept-Encoding", "")):
        body, headers["Content-Encoding"] = gzip.compress(body, compresslevel=1), "gzip"
    return web.Response(body=body, headers=headers)
