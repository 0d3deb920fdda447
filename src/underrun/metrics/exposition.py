"""A snapshot in the Prometheus text format."""

from underrun.metrics.catalogue import CATALOGUE
from underrun.metrics.dcgm import DCGM
from underrun.records.snapshot import Snapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render(snapshot: Snapshot, *, dcgm_names: bool = False) -> bytes:
    groups = [group for section in CATALOGUE.values() for group in section]
    if dcgm_names:
        groups.append(DCGM)
    text = "".join(line for group in groups for line in group.lines(snapshot))
    return text.encode(errors="replace")  # A name from /proc need not be valid UTF-8.
