"""Chooses when to trace the job, and keeps what the monitor has learnt of it."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from underrun.errors import UnderrunError
from underrun.monitor.capture_request import CapturePlan
from underrun.monitor.core import Monitor
from underrun.monitor.process import AgentProcess
from underrun.monitor.settings import Settings
from underrun.records.captures import Capture
from underrun.records.causes import about
from underrun.triggers.hang import HangTrigger
from underrun.triggers.table import Triggers

FIRST_TRACE_S = 0.5
GROWTH = 4
LONGEST_GAP_S = 30 * 60.0
"""Nobody knows when the job will end, so the gaps between traces grow from the first to this."""
WARMUP_S = HANG_S = 30.0
"""Shorter than a daemon's, since somebody is waiting."""
FINISH_S = 2.0


def settings(directory: Path) -> Settings:
    triggers = Triggers(warmup_s=WARMUP_S, hang=HangTrigger(for_s=HANG_S))
    return Settings(socket=directory / "underrun.sock", data_dir=directory, triggers=triggers)


class Watcher:
    """`say` is told when training is first seen, and of each fault that a trigger finds."""

    def __init__(self, monitor: Monitor, say: Callable[[str], None]) -> None:
        self.processes: dict[int, AgentProcess] = {}
        """Those that have exited too."""
        self.captures: list[Capture] = []
        """Oldest first. One whose analysis failed still has its evidence."""
        self._monitor, self._say = monitor, say
        self.have_stepped: set[int] = set()
        self._gap_s = FIRST_TRACE_S
        self._trace_at = 0.0
        monitor.captures.listeners.append(self._on_capture)

    def check(self) -> None:
        """Call several times a second."""
        now, registry = time.monotonic(), self._monitor.registry
        self.processes |= registry.processes
        training = {pid for pid, process in registry.processes.items() if process.progress.steps}
        if training - self.have_stepped:
            if not self.have_stepped:
                self._say("The job has begun to train. Its verdict follows when it ends.")
            self.have_stepped |= training
            self._gap_s, self._trace_at = FIRST_TRACE_S, now + FIRST_TRACE_S
        if training and now >= self._trace_at:
            self._gap_s = min(self._gap_s * GROWTH, LONGEST_GAP_S)
            self._trace_at = now + self._gap_s
            self.capture()

    def capture(self) -> None:
        for local in self._monitor.registry.jobs.values():
            if local.processes and not local.capturing:
                with contextlib.suppress(UnderrunError):  # The next one tries the disk again.
                    self._monitor.captures.start(local, CapturePlan("manual", "underrun profile"))

    async def finish_captures(self, timeout_s: float = FINISH_S) -> None:
        if under_way := self._monitor.captures.under_way.values():
            await asyncio.wait(under_way, timeout=timeout_s)

    def is_stalled(self) -> bool:
        """As of the processes' last reports."""
        stalls = (process.current_progress().stalled_s for process in self.processes.values())
        return any(stalled_s and stalled_s >= HANG_S for stalled_s in stalls)

    def _on_capture(self, capture: Capture) -> None:
        self.captures.append(capture)
        if is_news(capture):
            self._say(f"{capture.trigger}: {capture.reason}. {capture.outcome[1]}.")


def is_news(capture: Capture) -> bool:
    """Whether a trigger has found a fault, which may have passed by the job's end."""
    verdict = capture.verdict
    return capture.trigger != "manual" and verdict is not None and about(verdict.cause).is_fault
