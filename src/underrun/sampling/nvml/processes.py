"""The processes on a GPU, and the MIG instances that they run in."""

from contextlib import suppress

import msgspec
import pynvml as nvml

from underrun.records.samples import GpuProcess, MigInstance
from underrun.sampling.nvml import readings
from underrun.sampling.nvml.bounds import within_bounds
from underrun.sampling.nvml.meters import Gpm
from underrun.sampling.nvml.readings import Fields, Handle


class DeviceProcesses:
    """Lists one GPU's processes, by the MIG instances that `mig` last found."""

    def __init__(self) -> None:
        self._instances: dict[str, Handle] = {}
        self._gpm: dict[int, Gpm] = {}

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
        processes = (
            GpuProcess(pid, used, uuid)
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
