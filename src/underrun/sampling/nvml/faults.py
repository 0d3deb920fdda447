"""NVML's errors, in words that name the remedy."""

import pynvml as nvml

_RESET = "Look for an Xid in dmesg; run `underrun pause`, then reset the GPU or reboot."
_REMEDIES = {
    nvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "The NVIDIA driver is not loaded. Run `modprobe nvidia`, and check with nvidia-smi."
    ),
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "NVIDIA driver/library version mismatch, as after an upgrade."
        " Reload the kernel module or reboot."
    ),
    nvml.NVML_ERROR_NO_PERMISSION: (
        "No permission to use the GPU. Let the daemon's user and cgroup open /dev/nvidia*."
    ),
    nvml.NVML_ERROR_UNKNOWN: (
        'NVML answers "Unknown Error". Look for an Xid in dmesg. A container may have lost its'
        " devices at a `systemctl daemon-reload`: restart it."
    ),
    nvml.NVML_ERROR_GPU_IS_LOST: f"The GPU is lost: it has fallen off the bus. {_RESET}",
    nvml.NVML_ERROR_RESET_REQUIRED: f"The GPU requires a reset. {_RESET}",
}
UNSUPPORTED = (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound)
"""The GPU or the driver has no such reading, which is no fault."""


def explain(error: nvml.NVMLError) -> str:
    return _REMEDIES.get(
        error.value, f'NVML answers "{error}". Check nvidia-smi, and look for an Xid in dmesg.'
    )
