"""The GPU counters that we keep ourselves. They live in the daemon, to outlast any child."""

from typing import Any

from msgspec.structs import replace

from underrun.records.samples import GpuSample

COUNTERS = ("busy_seconds", "observed_seconds", "pcie_transmitted_bytes", "pcie_received_bytes")


class GpuCounters:
    """Adds up the increases in one GPU's samples."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = dict.fromkeys(COUNTERS, 0)
        self._xids: dict[int, int] | None = None
        self._xid_seen_at: dict[int, float] = {}

    def add(self, sample: GpuSample, now: float) -> GpuSample:
        """The sample with totals in place of its increases. XIDs stay while the GPU is down."""
        totals: dict[str, Any] = {}
        for name in COUNTERS:
            if (increase := getattr(sample, name)) is not None:
                self._totals[name] += increase
                totals[name] = self._totals[name]
        if sample.xids is not None:
            seen = self._xids or {}
            self._xids = seen | {code: seen.get(code, 0) + n for code, n in sample.xids.items()}
            self._xid_seen_at = self._xid_seen_at | dict.fromkeys(sample.xids, now)
        return replace(sample, xids=self._xids, xid_seen_at=self._xid_seen_at, **totals)
