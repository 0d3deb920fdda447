"""Readings that need no memory of earlier ones. Each gives fields of a `GpuSample`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml as nvml

from underrun.sampling.nvml.faults import UNSUPPORTED

Handle = Any
Fields = dict[str, Any]
Reading = Callable[[Handle], Fields]

CLOCK_EVENTS = {
    "idle": nvml.nvmlClocksEventReasonGpuIdle,
    "application_setting": nvml.nvmlClocksEventReasonApplicationsClocksSetting,
    "power_cap": nvml.nvmlClocksEventReasonSwPowerCap,
    "hardware": nvml.nvmlClocksEventReasonHwSlowdown,
    "sync_boost": nvml.nvmlClocksEventReasonSyncBoost,
    "software_thermal": nvml.nvmlClocksEventReasonSwThermalSlowdown,
    "hardware_thermal": nvml.nvmlClocksEventReasonHwThermalSlowdown,
    "power_brake": nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
}
_SLOWDOWNS = {
    "thermal": CLOCK_EVENTS["software_thermal"] | CLOCK_EVENTS["hardware_thermal"],
    "power": CLOCK_EVENTS["power_cap"] | CLOCK_EVENTS["power_brake"],
    "hardware": CLOCK_EVENTS["hardware"],
}
_MAX_MEMORY_BYTES = 2**44
_FLAGS = {0: False, 1: True}
_ALL_LINKS = 0xFFFFFFFF
_UNION_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
"""By NVML's value type."""


def field_values(device: Handle, **ids: int | tuple[int, int]) -> Fields:
    """The NVML fields that answer, each under the name that it was given here."""
    values = nvml.nvmlDeviceGetFieldValues(device, list(ids.values()))
    return {
        name: getattr(value.value, _UNION_MEMBERS[value.valueType])
        for name, value in zip(ids, values, strict=True)
        if value.nvmlReturn == nvml.NVML_SUCCESS and value.valueType < len(_UNION_MEMBERS)
    }


def single(field: str, read: Callable[[Handle], object]) -> Reading:
    return lambda device: {field: read(device)}


name = single("name", nvml.nvmlDeviceGetName)
minor_number = single("minor_number", nvml.nvmlDeviceGetMinorNumber)
bus_id = single("pci_bus_id", lambda d: nvml.nvmlDeviceGetPciInfo(d).busId)
power = single("power_watts", lambda d: nvml.nvmlDeviceGetPowerUsage(d) / 1000)
power_limit = single("power_limit_watts", lambda d: nvml.nvmlDeviceGetEnforcedPowerLimit(d) / 1000)
energy = single("energy_joules", lambda d: nvml.nvmlDeviceGetTotalEnergyConsumption(d) / 1000)
fan = single("fan_speed_ratio", lambda d: nvml.nvmlDeviceGetFanSpeed(d) / 100)
pcie_replays = single("pcie_replays", nvml.nvmlDeviceGetPcieReplayCounter)


def encoder(device: Handle) -> Fields:
    return {"encoder_utilization_ratio": nvml.nvmlDeviceGetEncoderUtilization(device)[0] / 100}


def decoder(device: Handle) -> Fields:
    return {"decoder_utilization_ratio": nvml.nvmlDeviceGetDecoderUtilization(device)[0] / 100}


def memory(device: Handle) -> Fields:
    try:
        info = nvml.nvmlDeviceGetMemoryInfo(device, version=nvml.nvmlMemory_v2)
    except UNSUPPORTED:
        info = nvml.nvmlDeviceGetMemoryInfo(device)
    if not 0 < info.total <= _MAX_MEMORY_BYTES:
        return {}
    parts = {part: getattr(info, part, None) for part in ("total", "used", "free", "reserved")}
    return {
        f"memory_{part}_bytes": count
        for part, count in parts.items()
        if count is not None and count <= info.total
    }


def temperature(device: Handle) -> Fields:
    try:
        celsius = nvml.nvmlDeviceGetTemperatureV(device, nvml.NVML_TEMPERATURE_GPU)
    except nvml.NVMLError_FunctionNotFound:
        celsius = nvml.nvmlDeviceGetTemperature(device, nvml.NVML_TEMPERATURE_GPU)
    return {"temperature_celsius": celsius}


def memory_temperature(device: Handle) -> Fields:
    return field_values(device, memory_temperature_celsius=nvml.NVML_FI_DEV_MEMORY_TEMP)


def clocks(device: Handle) -> Fields:
    return {
        "sm_clock_hertz": nvml.nvmlDeviceGetClockInfo(device, nvml.NVML_CLOCK_SM) * 10**6,
        "memory_clock_hertz": nvml.nvmlDeviceGetClockInfo(device, nvml.NVML_CLOCK_MEM) * 10**6,
    }


def clock_events(device: Handle) -> Fields:
    try:
        bits = nvml.nvmlDeviceGetCurrentClocksEventReasons(device)
    except nvml.NVMLError_FunctionNotFound:
        bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(device)
    if bits >= 2**31:  # Reasons take the lowest few bits, and a failed read sets them all.
        return {}
    return {
        "clock_events": {reason: bool(bits & bit) for reason, bit in CLOCK_EVENTS.items()},
        "slowed_by": tuple(kind for kind, mask in _SLOWDOWNS.items() if bits & mask),
    }


def ecc(device: Handle) -> Fields:
    kinds = {
        "corrected": nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
        "uncorrected": nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
    }
    errors = {
        label: nvml.nvmlDeviceGetTotalEccErrors(device, kind, nvml.NVML_VOLATILE_ECC)
        for label, kind in kinds.items()
    }
    return {"ecc_errors": errors}


def remapped_rows(device: Handle) -> Fields:
    corrected, uncorrected, pending, failed = nvml.nvmlDeviceGetRemappedRows(device)
    return {
        "remapped_rows": {"corrected": corrected, "uncorrected": uncorrected},
        "row_remap_pending": _FLAGS.get(pending),
        "row_remap_failed": _FLAGS.get(failed),
    }


def nvlink(device: Handle) -> Fields:
    kibibytes = field_values(
        device,
        nvlink_transmitted_bytes=(nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, _ALL_LINKS),
        nvlink_received_bytes=(nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, _ALL_LINKS),
    )
    return {field: count * 1024 for field, count in kibibytes.items()}


def process_memory(device: Handle) -> dict[int, int | None]:
    """Bytes by pid, of compute, graphics and MPS processes."""
    found = nvml.nvmlDeviceGetComputeRunningProcesses_v3(device)
    for others in (
        nvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
        nvml.nvmlDeviceGetMPSComputeRunningProcesses_v3,
    ):
        with suppress(nvml.NVMLError):
            found = others(device) + found
    used = {process.pid: process.usedGpuMemory for process in found}
    return {pid: None if (n or 0) > _MAX_MEMORY_BYTES else n for pid, n in used.items()}
