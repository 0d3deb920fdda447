"""The sampling process: answers each request with a sample of every GPU."""

import threading
import time
from collections.abc import Iterator
from concurrent import futures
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
        self._thread = futures.ThreadPoolExecutor(1)
        self._thread_id = self._thread.submit(threading.get_native_id).result()
        self._pending: futures.Future[GpuSample] | None = None
        self._asked_at = 0.0

    def sample(self, request: SampleRequest, wait_s: float) -> GpuSample | None:
        """`None` while the GPU is late. It is waited for only when it has just been asked."""
        if self._pending is None:
            self._asked_at = time.monotonic()
            self._pending = self._thread.submit(self._device.sample, request.interval_s)
            futures.wait([self._pending], wait_s)
        if not self._pending.done():
            return None if time.monotonic() - self._asked_at < request.timeout_s else self._stuck()
        sample, self._pending = self._pending.result(), None
        self.needs_restart = self._device.needs_restart
        return sample

    def _stuck(self) -> GpuSample:
        # A process with a thread that cannot be killed cannot be replaced: no GPU would be sampled.
        stat = procfs.parse_stat(procfs.read(f"/proc/self/task/{self._thread_id}/stat"))
        self.needs_restart = stat is not None and stat.state != "D"
        error = (
            "The GPU does not answer: an NVML call is stuck, past the sampling timeout."
            " Look for an Xid in dmesg; if it lasts, reset the GPU or reboot."
        )
        return GpuSample(self._device.index, self._device.uuid, error)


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
