import asyncio
import threading
from contextlib import suppress

import pytest
from nvml_double import NvmlDouble
from support import wait_until

from underrun.sampling.supervisor import GpuSampler


class Running:
    """A `GpuSampler` on a loop of its own, with every sample that it has given."""

    def __init__(self, interval_s, timeout_s):
        self.history = []
        self.sampler = GpuSampler(interval_s, timeout_s, self._keep)
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self.sampler.run())
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _keep(self):
        self.history.append(self.sampler.gpus)

    def _run(self):
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)
        self._loop.close()

    def call(self, method, *arguments):
        async def on_loop():
            if pending := getattr(self.sampler, method)(*arguments):
                await pending

        asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result()

    def gpu(self, index=0, where=lambda gpu: gpu.error is None):
        """Waits for a sample of that GPU which meets the condition."""
        return wait_until(
            lambda: next((g for g in self.sampler.gpus if g.index == index and where(g)), None)
        )

    def more(self, count):
        """Waits for so many further samples, and returns them."""
        start = len(self.history)
        wait_until(lambda: len(self.history) >= start + count)
        return self.history[start:]

    def error(self, words):
        wait_until(lambda: words in (self.sampler.state.error or ""), f"an error with {words!r}")

    def stop(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._task.cancel)
            self._thread.join()


@pytest.fixture
def nvml(tmp_path):
    return NvmlDouble(tmp_path / "nvml")


@pytest.fixture
def start(nvml, monkeypatch):
    """Starts a sampler over the double."""
    started = []

    def start(double=nvml, interval_s=0.02, timeout_s=20):
        for name, value in double.env.items():
            monkeypatch.setenv(name, value)
        started.append(Running(interval_s, timeout_s))
        return started[-1]

    yield start
    for running in started:
        running.stop()
