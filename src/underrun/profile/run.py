"""Watches a job from its start to its end."""

import asyncio
import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from underrun import bootstrap, protocol
from underrun.monitor.core import Monitor
from underrun.monitor.lifecycle import running
from underrun.profile import evidence, job
from underrun.profile.watcher import Watcher, settings
from underrun.text import duration

POLL_S = 0.1
LAST_CAPTURE_S = 30.0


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
        if child.returncode is None:
            watcher.capture()  # SIGTERM leaves most jobs no time to hand over their history.
            await watcher.finish_captures(LAST_CAPTURE_S)
        if stopped := child.poll() is None:
            await job.stop(child)
        status = child.wait()
        ending = f"{_ending(status, stopped)} after {duration(time.monotonic() - began)}"
        await watcher.finish_captures()
    return 0 if stopped else status, lambda: evidence.gather(monitor, watcher, ending, status != 0)


def _ending(status: int, stopped: bool) -> str:
    if stopped:
        return "The job was stopped by --for"
    if status < 0:
        return f"The job was ended by signal {-status}"
    return f"The job exited with status {status}" if status else "The job finished"
