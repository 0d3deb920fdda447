"""The GPUs that the kubelet gave to pods, from its device plugins' checkpoint file."""

import logging
import os
from pathlib import Path

import msgspec

from underrun.jobs.cgroups import placement
from underrun.jobs.devices import parse_device

log = logging.getLogger(__name__)

CHECKPOINT = Path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")


class _Allocation(msgspec.Struct):
    """The devices of one resource that one pod was given."""

    PodUID: str
    ResourceName: str
    DeviceIDs: dict[str, list[str]] | list[str] | None = None
    """By NUMA node since Kubernetes 1.20."""


class Kubelet:
    """Reads the checkpoint, and tells from /proc which of its pods still run."""

    def __init__(self, proc: Path, checkpoint: Path) -> None:
        self._proc = proc
        self._checkpoint = checkpoint
        self._pod_by_pid: dict[int, str | None] = {}
        self._logged_error = ""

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

    def _entries(self) -> list[_Allocation]:
        try:
            checkpoint = msgspec.json.decode(self._checkpoint.read_bytes(), type=dict)
            data = msgspec.convert(checkpoint.get("Data"), dict)
            return msgspec.convert(data.get("PodDeviceEntries") or [], list[_Allocation])
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            if str(error) != self._logged_error:
                self._logged_error = str(error)
                message = "Cannot read %s, so a pod's GPU counts only while a process uses it: %s"
                log.warning(message, self._checkpoint, error)
        return []

    def _running_pods(self) -> set[str | None]:
        """Reads only the processes that are new since the last call."""
        known = self._pod_by_pid
        pids = (int(name) for name in os.listdir(self._proc) if name.isdigit())
        self._pod_by_pid = {pid: known[pid] if pid in known else self._pod(pid) for pid in pids}
        return set(self._pod_by_pid.values())

    def _pod(self, pid: int) -> str | None:
        place = placement(self._proc, pid)
        return place.pod if place else None
