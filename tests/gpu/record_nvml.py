"""Records what NVML answers on a busy GPU, for tests/fixtures/nvml.

Usage: python tests/gpu/record_nvml.py OUTPUT_FILE
"""

import ctypes
import json
import sys
import threading
import time

import pynvml as nvml
import torch

CALLS = {
    "Name": (), "UUID": (), "MinorNumber": (), "PciInfo": (), "UtilizationRates": (),
    "MemoryInfo": (nvml.nvmlMemory_v2,), "PowerUsage": (), "EnforcedPowerLimit": (),
    "TotalEnergyConsumption": (), "TemperatureV": (0,), "Temperature": (0,), "FanSpeed": (),
    "ClockInfo": (nvml.NVML_CLOCK_SM,), "MaxClockInfo": (nvml.NVML_CLOCK_SM,),
    "CurrentClocksEventReasons": (), "TotalEccErrors": (0, 0), "RemappedRows": (),
    "EncoderUtilization": (), "DecoderUtilization": (), "MigMode": (), "PcieReplayCounter": (),
    "ComputeRunningProcesses": (), "GraphicsRunningProcesses": (),
    "MPSComputeRunningProcesses": (), "ProcessUtilization": (0,), "SupportedEventTypes": (),
    "NvLinkState": (0,),
}  # fmt: skip
FIELDS = (
    "MEMORY_TEMP", "POWER_INSTANT", "POWER_AVERAGE", "TOTAL_ENERGY_CONSUMPTION",
    "PCIE_COUNT_TX_BYTES", "PCIE_COUNT_RX_BYTES", "PCIE_REPLAY_COUNTER", "NVLINK_LINK_COUNT",
    "NVLINK_THROUGHPUT_DATA_TX", "NVLINK_THROUGHPUT_DATA_RX", "ECC_SBE_VOL_TOTAL",
    "ECC_DBE_VOL_TOTAL", "REMAPPED_COR", "REMAPPED_UNC", "REMAPPED_PENDING", "REMAPPED_FAILURE",
)  # fmt: skip
GPM = (
    "GRAPHICS_UTIL", "SM_UTIL", "SM_OCCUPANCY", "ANY_TENSOR_UTIL", "DRAM_BW_UTIL",
    "PCIE_TX_PER_SEC", "PCIE_RX_PER_SEC", "NVLINK_TOTAL_TX_PER_SEC",
)  # fmt: skip


def plain(value):
    if isinstance(value, ctypes.Structure):
        return {name: plain(getattr(value, name)) for name, *_ in value._fields_}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    return vars(value) if hasattr(value, "__dict__") else value


def timed(call, *arguments):
    """The answer of a second call, with its wall and CPU time."""
    for _ in range(2):
        wall, cpu = time.perf_counter(), time.thread_time()
        try:
            answer = {"value": plain(call(*arguments))}
        except nvml.NVMLError as error:
            answer = {"error": type(error).__name__}
        answer["wall_us"] = round((time.perf_counter() - wall) * 1e6)
        answer["cpu_us"] = round((time.thread_time() - cpu) * 1e6)
    return answer


def field(device, name):
    scope = 0xFFFFFFFF if "THROUGHPUT" in name else 0
    (value,) = nvml.nvmlDeviceGetFieldValues(
        device, [(getattr(nvml, f"NVML_FI_DEV_{name}"), scope)]
    )
    number = value.value.uiVal if value.valueType == 1 else value.value.ullVal
    return {"return": value.nvmlReturn, "type": value.valueType, "value": number}


def samples(device):
    _, found = nvml.nvmlDeviceGetSamples(device, nvml.NVML_GPU_UTILIZATION_SAMPLES, 0)
    now_us = time.time() * 1e6
    return [f"{sample.timeStamp - now_us:.0f} {sample.sampleValue.uiVal}" for sample in found]


def gpm(device):
    request = nvml.c_nvmlGpmMetricsGet_t()
    request.version, request.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, len(GPM)
    request.sample1 = nvml.nvmlGpmSampleGet(device, nvml.nvmlGpmSampleAlloc())
    time.sleep(1)
    request.sample2 = nvml.nvmlGpmSampleGet(device, nvml.nvmlGpmSampleAlloc())
    for metric, name in zip(request.metrics, GPM, strict=False):
        metric.metricId = getattr(nvml, f"NVML_GPM_METRIC_{name}")
    nvml.nvmlGpmMetricsGet(request)
    return {n: [m.nvmlReturn, m.value] for m, n in zip(request.metrics, GPM, strict=False)}


def work_half_the_time():
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    while True:
        until = time.monotonic() + 0.5
        while time.monotonic() < until:
            (matrix @ matrix)[0, 0].item()
        time.sleep(0.5)


def main(path):
    nvml.nvmlInit()
    device = nvml.nvmlDeviceGetHandleByIndex(0)
    threading.Thread(target=work_half_the_time, daemon=True).start()
    time.sleep(8)
    readings = {
        "load": "bf16 matrix products for 0.5 s, then idle for 0.5 s",
        "driver": nvml.nvmlSystemGetDriverVersion(),
        "calls": {
            n: timed(getattr(nvml, f"nvmlDeviceGet{n}"), device, *a) for n, a in CALLS.items()
        },
        "fields": {name: timed(field, device, name) for name in FIELDS},
        "samples_us_from_now_and_percent": timed(samples, device),
        "gpm_support": timed(nvml.nvmlGpmQueryDeviceSupport, device),
        "gpm_sample": timed(lambda: bool(nvml.nvmlGpmSampleGet(device, nvml.nvmlGpmSampleAlloc()))),
        "gpm": timed(gpm, device),
    }
    with open(path, "w") as file:
        json.dump(readings, file, indent=1)


if __name__ == "__main__":
    main(sys.argv[1])
