"""A stand-in for `libnvidia-ml.so.1` that the real pynvml loads, steered while it runs.

The library and this module map one file, so a change shows in the next NVML call.
"""

import ctypes
import fcntl
import mmap
import os
import shutil
from pathlib import Path

from nvml_double import build
from nvml_double.layout import CALLS, GPU_DEFAULTS, HANG, MAX_GPUS, State

GIB = 1 << 30
ERRORS = {
    "NotSupported": 3, "NoPermission": 4, "NotFound": 6, "DriverNotLoaded": 9, "GpuIsLost": 15,
    "ResetRequired": 16, "LibRmVersionMismatch": 18, "Unknown": 999,
}  # fmt: skip
CLOCK_EVENTS = {
    "idle": 0x1, "power_cap": 0x4, "hardware": 0x8, "software_thermal": 0x20,
    "hardware_thermal": 0x40, "power_brake": 0x80,
}  # fmt: skip


class NvmlDouble:
    """Idle H100-like GPUs. Symbols named in `omit` are left out, as by an old driver.

    Where a method takes `call`, it is part of an NVML function's name, such as `MemoryInfo`;
    `None` means every call. Where `gpu` is `None`, it means every GPU and the calls on none.
    """

    def __init__(self, directory, gpus=2, omit=()):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.library = self.directory / "libnvidia-ml.so.1"
        shutil.copy(build.library(omit), self.library)
        self._path = self.directory / "nvml-state"
        self._path.write_bytes(bytes(ctypes.sizeof(State)))
        self._path.chmod(0o666)  # A daemon under test may run as another user.
        with self._path.open("r+b") as file:
            self._state = State.from_buffer(mmap.mmap(file.fileno(), 0))
        for gpu in range(MAX_GPUS):
            self.set(gpu, **GPU_DEFAULTS | {"minor_number": gpu})
        self.set_count(gpus)

    @property
    def env(self):
        """The variables under which a process loads this double."""
        paths = filter(None, (str(self.directory), os.environ.get("LD_LIBRARY_PATH")))
        return {"LD_LIBRARY_PATH": ":".join(paths), "NVML_DOUBLE_STATE": str(self._path)}

    def uuid(self, gpu):
        return f"GPU-{gpu:08x}-0000-4000-8000-000000000000"

    def mig_uuid(self, gpu, instance):
        return f"MIG-{gpu:08x}-{instance:04x}-4000-8000-000000000000"

    def set_count(self, gpus):
        assert gpus <= MAX_GPUS
        self._state.count = gpus

    def set(
        self,
        gpu,
        processes=None,
        clock_events=None,
        sample_pattern=None,
        memory_pattern=None,
        process_utilization=None,
        **readings,
    ):
        """Changes the readings named in `layout.GPU_DEFAULTS`, which are in NVML's units.

        A process is a pid, or `(pid, bytes)`, or `(pid, bytes, MIG instance)`; its bytes may
        be `None`. The sample buffer repeats `sample_pattern`, or else holds `utilization`.
        That of memory likewise repeats `memory_pattern`, or holds `memory_utilization`.
        `process_utilization` goes with `processes`: percents by pid, where a pid that is left out
        ran nothing. Without it, the processes share `utilization` evenly.
        """
        device = self._state.gpus[gpu]
        for name, value in readings.items():
            assert name in GPU_DEFAULTS, f"the double has no reading named {name}"
            setattr(device, name, value)
        if clock_events is not None:
            device.clock_events = sum(CLOCK_EVENTS[name] for name in clock_events)
        if sample_pattern is not None:
            device.pattern[: len(sample_pattern)] = sample_pattern
            device.pattern_count = len(sample_pattern)
        if memory_pattern is not None:
            device.memory_pattern[: len(memory_pattern)] = memory_pattern
            device.memory_pattern_count = len(memory_pattern)
        if processes is not None:
            for slot, process in enumerate(processes):
                pid, used, *instance = process if isinstance(process, tuple) else (process, GIB)
                device.pids[slot] = pid
                device.process_bytes[slot] = -1 if used is None else used
                device.process_instances[slot] = instance[0] if instance else 0
                even = process_utilization is None
                device.process_percents[slot] = -1 if even else process_utilization.get(pid, 0)
            device.process_count = len(processes)

    def set_clock_event_bits(self, gpu, bits):
        self._state.gpus[gpu].clock_events = bits

    def xid(self, gpu, code):
        device = self._state.gpus[gpu]
        device.xids[device.xid_count % len(device.xids)] = code
        device.xid_count += 1

    def fail(self, error, gpu=None, call=None):
        """Answers with one of `ERRORS` until `heal`."""
        self._set_fault(ERRORS[error], gpu, call)

    def hang(self, gpu=None, call=None):
        """A call made from now until `heal` never returns, not even after `heal`."""
        self._set_fault(HANG, gpu, call)

    def heal(self, gpu=None, call=None):
        self._set_fault(0, gpu, call)

    def calls(self, call):
        """How often it has been called, by any process."""
        return sum(self._state.calls[index] for index in _matching(call))

    def in_use(self):
        """Whether a process has NVML open, which would block a GPU reset."""
        with self._path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _set_fault(self, fault, gpu, call):
        owners = [self._state, *self._state.gpus] if gpu is None else [self._state.gpus[gpu]]
        for index in _matching(call):
            for owner in owners:
                owner.faults[index] = fault


def _matching(call):
    found = [index for index, name in enumerate(CALLS) if (call or "") in name]
    assert found, f"the double has no call named {call}"
    return found
