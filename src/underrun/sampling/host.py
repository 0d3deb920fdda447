"""The host's CPU, memory, pressure, disks and network."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from underrun.procfs import PROC, read
from underrun.records.samples import HostSample

Fields = dict[str, Any]

_DEVICES_EVERY = 5
"""Samples between readings of pressure, disks and interfaces, of which a node may have hundreds."""
_CPU_MODES = ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")
"""Guest time is left out, since it is counted as user time too."""
_VIRTUAL_DISKS = ("loop", "ram", "zram")


class HostSampler:
    """Samples the host. It remembers CPU times, from which it works out utilization."""

    def __init__(self, proc: Path = PROC, sys: Path = Path("/sys")) -> None:
        self._proc, self._sys = proc, sys
        self._samples = 0
        self._devices: Fields = {}
        self._cpu_seconds = dict.fromkeys(_CPU_MODES, 0.0)
        self._cpu_ratio: float | None = None

    def sample(self) -> HostSample:
        if self._samples % _DEVICES_EVERY == 0:
            self._devices = _gather(self._pressure, self._disks, self._network)
        self._samples += 1
        return HostSample(**self._devices, **_gather(self._cpu, _load, _memory))

    def _cpu(self) -> Fields:
        times, before = psutil.cpu_times(), self._cpu_seconds
        # The kernel's iowait can fall, which Prometheus would take for a restart.
        self._cpu_seconds = {mode: max(before[mode], getattr(times, mode)) for mode in _CPU_MODES}
        spent = {mode: self._cpu_seconds[mode] - before[mode] for mode in _CPU_MODES}
        if any(before.values()) and (total := sum(spent.values())):
            self._cpu_ratio = max(0.0, 1 - (spent["idle"] + spent["iowait"]) / total)
        return {
            "cpus": psutil.cpu_count(),
            "cpu_seconds": self._cpu_seconds,
            "cpu_utilization_ratio": self._cpu_ratio,
        }

    def _pressure(self) -> Fields:
        seconds = {}
        for resource in ("cpu", "memory", "io"):
            if text := read(f"{self._proc}/pressure/{resource}"):
                seconds[resource] = int(text.partition("total=")[2].split()[0]) / 1e6
        return {"pressure_seconds": seconds}

    def _disks(self) -> Fields:
        whole = {name.replace("!", "/") for name in os.listdir(self._sys / "block")}
        disks = {
            name: disk
            for name, disk in psutil.disk_io_counters(perdisk=True, nowrap=False).items()
            if name in whole and not name.startswith(_VIRTUAL_DISKS)
        }
        return {
            "disk_read_bytes": {name: disk.read_bytes for name, disk in disks.items()},
            "disk_written_bytes": {name: disk.write_bytes for name, disk in disks.items()},
            "disk_busy_seconds": {name: disk.busy_time / 1000 for name, disk in disks.items()},
        }

    def _network(self) -> Fields:
        links = psutil.net_io_counters(pernic=True, nowrap=False)
        # Virtual interfaces come and go with pods. In a container, they are all there is.
        physical = [
            name for name in links if os.path.exists(f"{self._sys}/class/net/{name}/device")
        ]
        names = physical or [name for name in links if name != "lo"]
        return {
            "network_received_bytes": {name: links[name].bytes_recv for name in names},
            "network_transmitted_bytes": {name: links[name].bytes_sent for name in names},
        }


def _load() -> Fields:
    return {"load": dict(zip(("1m", "5m", "15m"), os.getloadavg(), strict=True))}


def _memory() -> Fields:
    memory = psutil.virtual_memory()
    return {"memory_total_bytes": memory.total, "memory_available_bytes": memory.available}


def _gather(*readings: Callable[[], Fields]) -> Fields:
    fields: Fields = {}
    for reading in readings:
        with suppress(Exception):  # psutil raises all sorts on an unusual /proc.
            fields |= reading()
    return fields
