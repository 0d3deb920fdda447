"""Watches a job from its start to its end, or for a while a process that runs already."""

import asyncio
import contextlib
import logging
import math
import os
import secrets
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from underrun import bootstrap, protocol
from underrun.errors import UnderrunError
from underrun.monitor.core import Monitor
from underrun.monitor.lifecycle import running
from underrun.monitor.outside import Observed, Observer
from underrun.profile import evidence, job
from underrun.profile.watcher import Watcher, settings
from underrun.text import duration

POLL_S = 0.1
LAST_CAPTURE_S = 30.0
LAST_SAMPLING_S = 3.0
"""By py-spy, of a job that --for is about to end and in which no agent has been heard."""


async def watch(
    command: Sequence[str], scratch: Path, limit_s: float | None, say: Callable[[str], None]
) -> tuple[int, Callable[[], list[evidence.Evidence]]]:
    """The exit status, and what gathers the evidence. Raises `OSError` if the job cannot start."""
    logging.disable()  # The terminal is the job's.
    monitor = Monitor(settings(scratch))
    watcher = Watcher(monitor, say)
    (scratch / evidence.EXITS).mkdir()
    async with running(monitor):
        environment = os.environ | bootstrap.variables(monitor.settings.socket, chosen=True)
        environment["UNDERRUN_RUN_ID"] = secrets.token_hex(8)
        environment[protocol.EXIT_DIRECTORY] = str(scratch / evidence.EXITS)
        child, began = job.start(command, environment), time.monotonic()
        say(f"Watching process {child.pid}.")

        while child.poll() is None and time.monotonic() - began < (limit_s or math.inf):
            watcher.check()
            await asyncio.sleep(POLL_S)
        observed: list[Observed] = []
        if child.returncode is None and not watcher.processes:
            with contextlib.suppress(UnderrunError):
                observer = Observer(monitor.node, monitor.resolver)
                observed = await observer.observe(child.pid, LAST_SAMPLING_S)
        elif child.returncode is None:
            watcher.capture()  # SIGTERM leaves most jobs no time to hand over their history.
            await watcher.finish_captures(LAST_CAPTURE_S)
        if stopped := child.poll() is None:
            await job.stop(child)
        status = child.wait()
        ending = f"{_ending(status, stopped)} after {duration(time.monotonic() - began)}"
        await watcher.finish_captures()

    def gather() -> list[evidence.Evidence]:
        sampled = [evidence.of_observed(one, f"underrun profile. {ending}") for one in observed]
        return sampled or evidence.gather(monitor, watcher, ending, status != 0)

    return 0 if stopped else status, gather


async def sample(
    pid: int, scratch: Path, for_s: float, say: Callable[[str], None]
) -> list[evidence.Evidence]:
    """Leaves the process running. An interrupt ends the sampling, and the verdict still comes."""
    logging.disable()
    interrupts: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: interrupts.append(number))
    async with running(Monitor(settings(scratch))) as monitor:
        say(f"Sampling process {pid} for {duration(for_s)}.")
        try:
            observer = Observer(monitor.node, monitor.resolver)
            observed = await observer.observe(pid, for_s, lambda: bool(interrupts))
        except UnderrunError as error:
            raise UnderrunError(f"Process {pid} cannot be sampled: {error}.") from error
    return [evidence.of_observed(one, f"underrun profile --pid {pid}") for one in observed]


def _ending(status: int, stopped: bool) -> str:
    if stopped:
        return "The job was stopped by --for"
    if status < 0:
        return f"The job was ended by signal {-status}"
    return f"The job exited with status {status}" if status else "The job finished"
