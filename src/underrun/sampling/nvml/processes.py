"""The processes on a GPU, and the MIG instances that they run in."""

import time
from contextlib import suppress
from statistics import fmean

import msgspec
import pynvml as nvml

from underrun.records.samples import GpuProcess, MigInstance
from underrun.sampling.nvml import readings
from underrun.sampling.nvml.bounds import within_bounds
from underrun.sampling.nvml.meters import Gpm
from underrun.sampling.nvml.readings import Fields, Handle

_LEAST_LOOK_BACK_S = 1.0
"""The driver's longest sample period. In less time, no new sample would pass for no work."""


class DeviceProcesses:
    """Lists one GPU's processes, by the MIG instances that `mig` last found."""

    def __init__(self) -> None:
        self._instances: dict[str, Handle] = {}
        self._gpm: dict[int, Gpm] = {}
        self._listed_at = time.monotonic()

    def mig(self, device: Handle) -> Fields:
        """Finds the instances afresh, since handles go stale when MIG is reconfigured."""
        self._instances = {}
        if nvml.nvmlDeviceGetMigMode(device)[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return {"mig_enabled": False}
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(device)):
            with suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(device, slot)
                self._instances[nvml.nvmlDeviceGetUUID(handle)] = handle
        instances = tuple(self._describe(device, uuid) for uuid in self._instances)
        return {"mig_enabled": True, "mig_instances": instances}

    def running(self, device: Handle) -> Fields:
        found: dict[str | None, dict[int, int | None]] = {}
        for uuid, handle in self._instances.items():
            with suppress(nvml.NVMLError):
                found[uuid] = readings.process_memory(handle)
        if not found:  # Under MIG, the whole GPU's list is for root alone.
            found[None] = readings.process_memory(device)
        since, self._listed_at = self._listed_at, time.monotonic()
        ratios: dict[int, float] = {}
        if len(pids := list(found.get(None, ()))) > 1:  # It takes 2 ms of CPU on an H200.
            with suppress(nvml.NVMLError):
                ratios = _utilization(device, pids, self._listed_at - since)
        processes = (
            GpuProcess(pid, used, uuid, ratios.get(pid))
            for uuid, memory in found.items()
            for pid, used in memory.items()
        )
        return {"processes": tuple(processes)}

    def _describe(self, device: Handle, uuid: str) -> MigInstance:
        handle = self._instances[uuid]
        fields: Fields = {}
        for read in (readings.name, readings.memory):
            with suppress(nvml.NVMLError, UnicodeDecodeError):
                fields |= read(handle)
        with suppress(nvml.NVMLError):
            number = fields["gpu_instance"] = nvml.nvmlDeviceGetGpuInstanceId(handle)
            fields |= self._gpm.setdefault(number, Gpm(number))(device)
        return msgspec.convert({"uuid": uuid, **within_bounds(fields)}, MigInstance)


def _utilization(device: Handle, pids: list[int], elapsed_s: float) -> dict[int, float]:
    """By pid, over the last `elapsed_s`. The driver leaves out a process that ran nothing."""
    with suppress(nvml.NVMLError):
        if nvml.nvmlDeviceGetMPSComputeRunningProcesses_v3(device):
            return {}  # MPS runs its clients' work in its server's name.
    since_us = int((time.time() - max(elapsed_s, _LEAST_LOOK_BACK_S)) * 1e6)
    percents: dict[int, list[int]] = {pid: [] for pid in pids}
    with suppress(nvml.NVMLError_NotFound):
        for sample in nvml.nvmlDeviceGetProcessUtilization(device, since_us):
            percents.get(sample.pid, []).append(sample.smUtil)
    sound = {pid: each or [0] for pid, each in percents.items() if max(each, default=0) <= 100}
    return {pid: fmean(each) / 100 for pid, each in sound.items()}
