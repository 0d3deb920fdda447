"""The GPUs that the kubelet gave to pods, from its device plugins' checkpoint file."""

import logging
import os
from pathlib import Path

import msgspec

from underrun.jobs.cgroups import placement
from underrun.jobs.devices import parse_device

log = logging.getLogger(__name__)

CHECKPOINT = Path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")


class _Entry(msgspec.Struct):
    PodUID: str
    ResourceName: str
    DeviceIDs: dict[str, list[str]] | list[str] | None = None
    """By NUMA node since Kubernetes 1.20."""


class _Data(msgspec.Struct):
    PodDeviceEntries: list[_Entry] | None = None


class _Checkpoint(msgspec.Struct):
    Data: _Data


class Kubelet:
    def __init__(self, proc: Path, checkpoint: Path) -> None:
        self._proc = proc
        self._checkpoint = checkpoint
        self._pod_by_pid: dict[int, str | None] = {}
        self._complaint = ""

    def allocations(self) -> list[tuple[str, int | str]]:
        """Pairs of a running pod's UID and a device."""
        pairs: list[tuple[str, int | str]] = []
        for entry in self._entries():
            ids = entry.DeviceIDs or []
            names = ids if isinstance(ids, list) else [n for node in ids.values() for n in node]
            if entry.ResourceName.startswith("nvidia.com/"):
                devices = map(parse_device, names)
                pairs += [(entry.PodUID, device) for device in devices if device is not None]
        # The kubelet keeps a finished pod's entry until it next hands out a device.
        running = self._running_pods() if pairs else set()
        return [pair for pair in dict.fromkeys(pairs) if pair[0] in running]

    def _entries(self) -> list[_Entry]:
        try:
            checkpoint = msgspec.json.decode(self._checkpoint.read_bytes(), type=_Checkpoint)
        except FileNotFoundError:
            return []
        except (OSError, ValueError) as error:
            if str(error) != self._complaint:
                self._complaint = str(error)
                log.warning(
                    "Cannot read %s, so a pod's GPU counts only while a process uses it: %s",
                    self._checkpoint,
                    error,
                )
            return []
        return checkpoint.Data.PodDeviceEntries or []

    def _running_pods(self) -> set[str | None]:
        """Reads only the processes that are new since the last call."""
        known = self._pod_by_pid
        pids = (int(name) for name in os.listdir(self._proc) if name.isdigit())
        self._pod_by_pid = {pid: known[pid] if pid in known else self._pod(pid) for pid in pids}
        return set(self._pod_by_pid.values())

    def _pod(self, pid: int) -> str | None:
        place = placement(self._proc, pid)
        return place.pod if place else None
