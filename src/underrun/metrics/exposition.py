"""A snapshot in the Prometheus text format."""

import logging
from typing import Any

from underrun.metrics.catalogue import CATALOGUE
from underrun.metrics.dcgm import DCGM
from underrun.metrics.model import Group
from underrun.rates import Rates
from underrun.records.snapshot import Snapshot

log = logging.getLogger(__name__)
_logged = Rates()

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render(snapshot: Snapshot, *, dcgm_names: bool = False) -> bytes:
    groups = [group for section in CATALOGUE.values() for group in section]
    if dcgm_names:
        groups.append(DCGM)
    text = "".join(_text(group, snapshot) for group in groups)
    return text.encode(errors="replace")  # A name from /proc need not be valid UTF-8.


def _text(group: Group[Any], snapshot: Snapshot) -> str:
    """A group that fails is left out, and logged once an hour."""
    try:
        return "".join(group.lines(snapshot))
    except Exception:
        if _logged.allows(first := group.metrics[0].name, 1 / 3600, 1):
            log.exception("A bug keeps %s and the metrics of its group out of the scrape", first)
        return ""
