"""One GPU: which readings to take when, and what a failed one costs."""

from contextlib import suppress

import pynvml as nvml

from underrun.records.samples import GpuSample
from underrun.sampling.counters import COUNTERS
from underrun.sampling.nvml import meters, readings
from underrun.sampling.nvml.bounds import within_bounds
from underrun.sampling.nvml.faults import UNSUPPORTED, explain
from underrun.sampling.nvml.processes import DeviceProcesses
from underrun.sampling.nvml.readings import Fields, Handle, Reading

# A reading is taken every so many samples, or every so many seconds if that is sooner.
ALWAYS, OFTEN, RARELY = 1, 5, 30


class GpuReader:
    """Samples one GPU. Costly readings are taken less often, and repeated in between."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.uuid = ""
        self.needs_restart = False
        self._handle: Handle = None
        self._utilization = meters.Utilization()
        self._xids = meters.Xids()
        self._schedule: dict[int, list[Reading]] = {}
        self._latest: dict[int, Fields] = {}
        self._samples = 0

    def sample(self, interval_s: float) -> GpuSample:
        self.needs_restart = False
        try:
            if not self._schedule:
                self._open()
            fields = self._read(interval_s)
        except nvml.NVMLError as error:
            self.needs_restart = error.value != nvml.NVML_ERROR_NO_PERMISSION
            self._samples = 0
            self._utilization.forget()
            fields = {"error": explain(error)}
        return GpuSample(self.index, self.uuid, xids=self._xids.drain(), **fields)

    def _open(self) -> None:
        self._handle = nvml.nvmlDeviceGetHandleByIndex(self.index)
        self.uuid = nvml.nvmlDeviceGetUUID(self._handle)
        processes = DeviceProcesses()
        memory_busy = meters.SampleBuffer(nvml.NVML_MEMORY_UTILIZATION_SAMPLES, "memory")
        # On an H200, energy takes 6 ms of CPU; the fan, PCIe counters and MIG mode 0.2 ms each.
        self._schedule = {
            RARELY: [
                readings.name, readings.minor_number, readings.bus_id, self._xids.register,
                readings.energy, readings.fan, readings.pcie_replays,
            ],
            OFTEN: [
                processes.mig, readings.encoder, readings.decoder,
                readings.single("memory_utilization_ratio", memory_busy.mean_ratio),
                readings.power_limit, readings.memory_temperature, readings.clocks, readings.ecc,
                readings.remapped_rows, readings.nvlink,
            ],
            ALWAYS: [
                self._utilization, readings.memory, readings.power, readings.temperature,
                readings.clock_events, processes.running,
            ],
        }  # fmt: skip
        if self._has_gpm():
            self._schedule[OFTEN].append(meters.Gpm())
        else:
            self._schedule[ALWAYS].append(meters.PcieCounters())

    def _has_gpm(self) -> bool:
        with suppress(nvml.NVMLError):
            return bool(nvml.nvmlGpmQueryDeviceSupport(self._handle).isSupportedDevice)
        return False

    def _read(self, interval_s: float) -> Fields:
        fields: Fields = {}
        for period, due in self._schedule.items():
            if self._samples % max(1, int(period / max(1.0, interval_s))):
                fields |= self._latest[period]
                continue
            fresh = self._take(due, vital=period == ALWAYS)
            fields |= fresh
            # An increase is reported once. Until the next reading, its counter stands still.
            self._latest[period] = fresh | {name: 0 for name in COUNTERS if name in fresh}
        self._samples += 1
        return fields

    def _take(self, due: list[Reading], vital: bool) -> Fields:
        """Raises if the GPU is lost, or if the readings are vital and faults left none of them."""
        fields: Fields = {}
        fault = None
        for read in due:
            try:
                fields |= within_bounds(read(self._handle))
            except (*UNSUPPORTED, UnicodeDecodeError):  # The last is a garbled name.
                continue
            except nvml.NVMLError_GpuIsLost:
                raise
            except nvml.NVMLError as error:
                fault = error.value
        if vital and fault and not fields:
            raise nvml.NVMLError(fault)
        return fields
