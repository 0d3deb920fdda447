"""Samples GPUs through a child process, and replaces the child when it fails or sticks."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from underrun.errors import UnderrunError
from underrun.records.samples import GpuSample, SourceState
from underrun.sampling.counters import GpuCounters
from underrun.sampling.messages import SampleReply, SampleRequest

log = logging.getLogger(__name__)

RECOVERY_S = 30.0
"""How long a fault may last before a fresh child is tried, and the longest wait between tries.

It leaves room for NVML's start, which takes seconds for each GPU without persistence mode.
"""
_REAP_POLL_S = 0.02
_MAX_REPLY_BYTES = 16 << 20
_STARTING = "NVML is starting."
_PAUSED = "GPU sampling is paused. Run `underrun resume`."
_STUCK = (
    "NVML does not answer: a driver call is stuck, past the sampling timeout."
    " Look for an Xid in dmesg; if it lasts, reboot."
)
_decode = msgspec.json.Decoder(SampleReply).decode


class GpuSampler:
    """Keeps the latest sample in `gpus`. That is empty while `state.error` says why."""

    def __init__(self, interval_s: float, timeout_s: float, on_sample: Callable[[], None]) -> None:
        self.gpus: tuple[GpuSample, ...] = ()
        self.state = SourceState(error=_STARTING)
        self.driver_version: str | None = None
        self.paused = False
        self._request = SampleRequest(interval_s, timeout_s)
        self._on_sample = on_sample
        self._child: subprocess.Popen[bytes] | None = None
        self._counters: defaultdict[str, GpuCounters] = defaultdict(GpuCounters)
        self._latest: dict[int, GpuSample] = {}
        self._wake = asyncio.Event()

    def configure(self, interval_s: float, timeout_s: float) -> None:
        if (request := SampleRequest(interval_s, timeout_s)) != self._request:
            self._request = request
            self._wake.set()

    async def pause(self) -> None:
        """Returns once the child is gone, and with it every NVML handle."""
        self.paused = True
        self.gpus, self.state = (), replace(self.state, error=_PAUSED)
        self._wake.set()
        if stuck := await self._end_child():
            raise UnderrunError(stuck)

    def resume(self) -> None:
        if self.paused:
            self.paused, self.state = False, replace(self.state, error=_STARTING)
            self._wake.set()

    async def run(self) -> NoReturn:
        """Samples until it is cancelled."""
        retry_s = 0.0
        try:
            while True:
                if self.paused:
                    await self._sleep(RECOVERY_S)
                    continue
                started, last_success_at = time.monotonic(), self.state.last_success_at
                await self._run_child()
                while stuck := await self._end_child():
                    self._fail(stuck)
                if self.state.last_success_at != last_success_at:
                    retry_s = 0.0
                retry_s = min(RECOVERY_S, 2 * retry_s or self._request.interval_s)
                await self._sleep(started + retry_s - time.monotonic())
        finally:
            await self._end_child()

    async def _run_child(self) -> None:
        try:
            link, self._child = _start_child()
            reader, writer = await asyncio.open_unix_connection(sock=link, limit=_MAX_REPLY_BYTES)
        except OSError as error:
            self._fail(f"The NVML sampler cannot be started: {error}.")
            return
        try:
            await self._sample_until_fault(reader, writer)
        except (OSError, ValueError):
            if self._child:  # Else we ended it ourselves, for a pause.
                self._fail("The NVML sampler ended unexpectedly, and will be started again.")
        finally:
            writer.close()

    async def _sample_until_fault(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        healthy_at = time.monotonic()
        while time.monotonic() - healthy_at < RECOVERY_S:
            asked_at = time.monotonic()
            writer.write(msgspec.json.encode(self._request) + b"\n")
            reply = await self._receive(reader)
            if self.paused:
                return
            if reply.error:
                self._fail(reply.error)
                return
            self._accept(reply)
            await self._sleep(asked_at + self._request.interval_s - time.monotonic())
            if not reply.needs_restart:
                healthy_at = time.monotonic()

    async def _receive(self, reader: asyncio.StreamReader) -> SampleReply:
        line = asyncio.ensure_future(reader.readline())
        timeout_s = self._request.timeout_s
        try:
            await asyncio.wait([line], timeout=timeout_s)
            if not line.done() and timeout_s < RECOVERY_S:
                self._fail(_STUCK)
                await asyncio.wait([line], timeout=RECOVERY_S - timeout_s)
            return _decode(line.result()) if line.done() else SampleReply(error=_STUCK)
        finally:
            line.cancel()

    def _accept(self, reply: SampleReply) -> None:
        now = time.time()
        previous = {gpu.index: gpu for gpu in self.gpus}  # For a GPU that is merely late.
        gpus = (
            self._count(sample, now) if sample else previous.get(index)
            for index, sample in enumerate(reply.gpus)
        )
        self.gpus = tuple(filter(None, gpus))
        if self.state.error:
            log.info("NVML is up: driver %s, GPUs: %d", reply.driver_version, len(reply.gpus))
        self.state = replace(self.state, error=None, last_success_at=now)
        self.driver_version = reply.driver_version
        try:
            self._on_sample()
        except Exception:
            log.exception("A GPU sample could not be handled")

    def _count(self, sample: GpuSample, now: float) -> GpuSample:
        latest = self._latest.get(sample.index, GpuSample(sample.index, ""))
        if sample.error != latest.error:
            log.warning("GPU %d: %s", sample.index, sample.error or "It answers again.")
        if not sample.uuid:  # A lost GPU does not give even its UUID to a new child.
            sample = replace(sample, uuid=latest.uuid)
        self._latest[sample.index] = sample
        return self._counters[sample.uuid].add(sample, now)

    def _fail(self, error: str) -> None:
        if self.paused:
            return
        if error != self.state.error:
            log.warning("%s", error)
        self.gpus = ()
        self.state = replace(self.state, error=error, failures=self.state.failures + 1)

    async def _end_child(self) -> str | None:
        """Kills and reaps the child, or says why it cannot."""
        if (child := self._child) is None:
            return None
        child.kill()
        deadline = time.monotonic() + self._request.timeout_s
        while child.poll() is None:
            if time.monotonic() > deadline:
                return (
                    f"The NVML sampler (pid {child.pid}) is stuck in the driver and cannot be"
                    " killed, so it still holds the GPUs. If it lasts, reboot."
                )
            await asyncio.sleep(_REAP_POLL_S)
        if self._child is child:
            self._child = None
        return None

    async def _sleep(self, seconds: float) -> None:
        """Ends early on a pause, a resumption or new settings."""
        timer = asyncio.get_running_loop().call_later(seconds, self._wake.set)
        await self._wake.wait()
        timer.cancel()
        self._wake.clear()


def _start_child() -> tuple[socket.socket, "subprocess.Popen[bytes]"]:
    # Not asyncio's subprocesses: before Python 3.12 they are watched by a thread.
    ours, theirs = socket.socketpair()
    with theirs:
        return ours, subprocess.Popen(
            # With -S no sitecustomize or .pth file runs, so the child needs our own path.
            [sys.executable, "-S", "-m", "underrun.sampling.nvml", str(os.getpid())],
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                "UNDERRUN_DISABLE": "1",
                "MALLOC_ARENA_MAX": "1",
            },
            cwd="/",
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the daemon.
        )
