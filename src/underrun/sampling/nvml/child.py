"""The sampling process: answers each request with a sample of every GPU."""

import os
import queue
import threading
import time
import traceback
from collections.abc import Iterator
from typing import BinaryIO

import msgspec
import pynvml as nvml

from underrun import procfs
from underrun.records.samples import GpuSample
from underrun.sampling.messages import SampleReply, SampleRequest
from underrun.sampling.nvml.device import GpuReader
from underrun.sampling.nvml.faults import explain

_WAIT_S = 0.25
"""How long one GPU may keep the next waiting. A healthy one answers in a few milliseconds."""


class GpuThread:
    """Samples one GPU on a thread of its own, so that a stuck call holds up no other GPU."""

    def __init__(self, index: int) -> None:
        self.needs_restart = False
        self._device = GpuReader(index)
        self._requests: queue.SimpleQueue[SampleRequest] = queue.SimpleQueue()
        self._samples: queue.SimpleQueue[GpuSample] = queue.SimpleQueue()
        self._asked_at: float | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def sample(self, request: SampleRequest, wait_s: float) -> GpuSample | None:
        if self._asked_at is None:
            self._asked_at = time.monotonic()
            self._requests.put(request)
        else:
            wait_s = 0
        try:
            sample = self._samples.get(timeout=wait_s)
        except queue.Empty:
            return None if time.monotonic() - self._asked_at < request.timeout_s else self._stuck()
        self._asked_at = None
        self.needs_restart = self._device.needs_restart
        return sample

    def _stuck(self) -> GpuSample:
        # A process with a thread that cannot be killed cannot be replaced: no GPU would be sampled.
        stat = procfs.parse_stat(procfs.read(f"/proc/self/task/{self._thread.native_id}/stat"))
        self.needs_restart = stat is not None and stat.state != "D"
        error = (
            "The GPU does not answer: an NVML call is stuck, past the sampling timeout."
            " Look for an Xid in dmesg; if it lasts, reset the GPU or reboot."
        )
        return GpuSample(self._device.index, self._device.uuid, error)

    def _serve(self) -> None:
        try:
            while True:
                self._samples.put(self._device.sample(self._requests.get().interval_s))
        except Exception:  # A fault of ours must not pass for a stuck GPU.
            traceback.print_exc()
            os._exit(1)


def _replies(requests: Iterator[SampleRequest]) -> Iterator[SampleReply]:
    workers: list[GpuThread] = []
    try:
        nvml.nvmlInit()
        version = nvml.nvmlSystemGetDriverVersion()
        for request in requests:
            count = nvml.nvmlDeviceGetCount()
            workers += [GpuThread(index) for index in range(len(workers), count)]
            # Even if every GPU is stuck, the answer comes within half the timeout.
            wait_s = min(_WAIT_S, request.timeout_s / 2 / max(1, len(workers)))
            gpus = tuple(worker.sample(request, wait_s) for worker in workers)
            needs_restart = any(worker.needs_restart for worker in workers)
            yield SampleReply(driver_version=version, gpus=gpus, needs_restart=needs_restart)
    except nvml.NVMLError as error:
        yield SampleReply(error=explain(error))


def serve(requests: BinaryIO, answers: BinaryIO) -> None:
    for answer in _replies(map(msgspec.json.Decoder(SampleRequest).decode, requests)):
        answers.write(msgspec.json.encode(answer) + b"\n")
        answers.flush()
