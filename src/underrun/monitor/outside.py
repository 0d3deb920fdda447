"""Watches a process that has no agent, by py-spy and the node's readings."""

import asyncio
import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, cast

import psutil

from underrun import stored, tasks
from underrun.errors import UnderrunError
from underrun.jobs import JobResolver, owner_of
from underrun.monitor import pyspy, recordings
from underrun.monitor.node import NodeReadings
from underrun.monitor.process import AgentProcess
from underrun.monitor.recordings import Stretch
from underrun.monitor.stream import PeerStream
from underrun.records.captures import CONTEXT_FILE, CapturedProcess
from underrun.records.jobs import Peer
from underrun.records.messages import Hello
from underrun.records.recording import NodeContext
from underrun.text import duration

DEFAULT_S = 15.0
STRETCH_S = 5
"""py-spy runs for this long at a time. In between, we check whose processes it has read."""
KEPT_S = 300
MAX_DESCENDANTS = 100
"""py-spy starts a thread for each."""
MAX_JUDGED = 8
USAGE_PERIOD_S = 1.0


class Observed(NamedTuple):
    """The evidence for a capture of one process."""

    process: AgentProcess
    record: CapturedProcess
    files: dict[str, bytes]


def may_read(asker: Peer, pid: int) -> bool:
    """False if it is gone. The kernel gives root the memory of one that changed its privileges."""
    try:
        peer = owner_of(pid)
        holder = os.stat(f"/proc/{pid}/mem").st_uid
    except (UnderrunError, OSError):
        return False
    return asker.administrator or (peer.owner == asker.owner and asker.uid in (0, holder))


class Observer:
    """Observes once. With no `asker`, only the kernel limits what is read."""

    def __init__(self, node: NodeReadings, resolver: JobResolver, asker: Peer | None = None):
        self._node, self._resolver = node, resolver
        self._asker = None if asker is None or asker.administrator else asker
        self._family: dict[int, AgentProcess] = {}
        self._stretches: deque[Stretch] = deque(maxlen=KEPT_S // STRETCH_S)
        self._is_crowded = False

    async def observe(
        self, pid: int, for_s: float, interrupted: Callable[[], bool] = lambda: False
    ) -> list[Observed]:
        """The process or, of a launcher, those below it that run a model.

        Raises `UnderrunError` with a clause that has the remedy.
        """
        program = pyspy.find()
        await self._add(pid)
        if (root := self._family.get(pid)) is None or not self._node.sample_process(root):
            raise UnderrunError("there is no such process. `nvidia-smi` and `ps` show the pids")
        await self._dump(program, pid)
        await self._read_family(root)
        async with tasks.background(self._keep_reading(root)):
            left_s = math.ceil(for_s)
            while left_s > 0 and not interrupted():
                if not await self._sample(program, root, min(left_s, STRETCH_S), interrupted):
                    break
                left_s -= STRETCH_S
        if not self._threads(pid):
            raise UnderrunError("it exited, or the sampling was interrupted, too soon")
        return [self._observed(process, root) for process in self._subjects(root)[:MAX_JUDGED]]

    async def _dump(self, program: str, pid: int) -> None:
        """Tells why it cannot be sampled. A stack that changes while it is read fails a dump."""
        for _ in range(2):
            with contextlib.suppress(UnderrunError):
                await pyspy.dump(program, pid)
                return
        await pyspy.dump(program, pid)

    async def _sample(
        self, program: str, root: AgentProcess, seconds: int, interrupted: Callable[[], bool]
    ) -> bool:
        """Returns whether to go on."""
        began_s = time.monotonic()
        try:
            threads = await pyspy.sample(program, root.pid, seconds, not self._is_crowded)
        except UnderrunError:
            if not (self._stretches or interrupted()) and self._node.sample_process(root):
                raise
            return False
        ended_s, is_alive = time.monotonic(), self._node.sample_process(root)
        if asker := self._asker:  # A pid that has been freed may be somebody else's by now.
            own = {pid for pid in {t.pid for t in threads} if is_alive and may_read(asker, pid)}
            threads = [thread for thread in threads if thread.pid in own and root.pid in own]
        if threads:
            self._stretches.append(Stretch(began_s, ended_s, threads))
        seen = {thread.pid for stretch in self._stretches for thread in stretch.threads}
        self._family = {pid: p for pid, p in self._family.items() if pid in seen or not p.gone}
        return is_alive

    async def _keep_reading(self, root: AgentProcess) -> None:
        while True:
            await asyncio.sleep(USAGE_PERIOD_S)
            await self._read_family(root)

    async def _read_family(self, root: AgentProcess) -> None:
        """Which of them are to be judged shows only in their stacks."""
        descendants = await asyncio.to_thread(_descendants, root.pid)
        self._is_crowded = len(descendants) > MAX_DESCENDANTS
        for pid in descendants[:MAX_DESCENDANTS]:
            if pid not in self._family:
                await self._add(pid)
        for process in list(self._family.values()):
            process.gone = process.gone or not self._node.sample_process(process)
            if not process.gone and not process.gpus:  # NVML forgets one that is exiting.
                self._node.match_gpus(process)

    async def _add(self, pid: int) -> None:
        with contextlib.suppress(UnderrunError):  # It has exited.
            peer = owner_of(pid)
            if self._asker is None or may_read(self._asker, pid):
                job = await self._resolver.resolve(peer, {})
                # It is never registered, so nothing is sent to it.
                self._family[pid] = AgentProcess(peer, job, Hello(), cast(PeerStream, None))

    def _threads(self, pid: int) -> list[pyspy.ThreadSamples]:
        return recordings.merged((t for stretch in self._stretches for t in stretch.threads), pid)

    def _subjects(self, root: AgentProcess) -> list[AgentProcess]:
        def works(process: AgentProcess) -> bool:
            threads = self._threads(process.pid)
            if not threads or recordings.is_worker(threads):
                return False
            return bool(process.gpus) or recordings.runs_a_model(threads)

        return [root] if works(root) else list(filter(works, self._family.values())) or [root]

    def _observed(self, process: AgentProcess, root: AgentProcess) -> Observed:
        stretches = list(self._stretches)
        recording = recordings.of_samples(process.pid, stretches)
        span_s = stretches[-1].ended_s - stretches[0].began_s
        if process.usage and process.usage.stopped:
            process.silent_s = math.inf
        context = self._node.context([process], NodeContext(window_s=span_s))
        name = process.file_name("recording")
        notes = [f"sampled by py-spy for {duration(span_s)}"]
        if process is not root:
            notes.append(f"process {root.pid} only launched it")
        if self._node.nvml.gpus and not process.gpus:
            notes.append("NVML lists it on no GPU, as happens inside a container")
        if self._is_crowded:
            notes.append(f"its children were left out, as they are over {MAX_DESCENDANTS}")
        note = "; ".join(notes)
        record = CapturedProcess(process.pid, None, process.gpus, {"recording": name}, note=note)
        files = {name: stored.encode(recording), CONTEXT_FILE: stored.encode(context)}
        return Observed(process, record, files)


def _descendants(pid: int) -> list[int]:
    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []
