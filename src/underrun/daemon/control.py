"""What may be asked of the daemon, each thing as far as the asker may see."""

import socket
from collections.abc import AsyncIterator
from pathlib import Path

from underrun import __version__
from underrun.daemon.node import only_processes
from underrun.daemon.registry import LocalJob, Process, job_of
from underrun.daemon.state import State
from underrun.errors import UnderrunError
from underrun.records.captures import ANALYSIS_FILE, CONTEXT_FILE, Capture
from underrun.records.jobs import Peer
from underrun.records.messages import CaptureOptions, Target
from underrun.records.status import JobStatus, ProcessStatus, Status
from underrun.text import printable

_MOST_NAMED = 10


class Control:
    def __init__(self, state: State, asker: Peer) -> None:
        self._state, self._asker = state, asker
        self._owner = None if asker.administrator else asker.owner

    def status(self) -> Status:
        state, node = self._state, self._state.node
        visible = self.select(Target())
        pids = {process.pid for _, processes in visible for process in processes}
        pids.update(pid for pid, job in state.tenants.strangers.items() if self._asker.may_see(job))
        low = state.tenants.unregistered_and_low(state.settings.triggers.low_utilization)
        notices = [notice for pid, notice in low if self._asker.administrator or pid in pids]
        if state.settings_error and self._asker.administrator:
            notices.append(state.settings_error)
        if state.socket_error:
            notices.append(state.socket_error)
        return Status(
            version=__version__,
            node=socket.gethostname(),
            socket=printable(str(state.settings.socket)),
            listen=state.listen,
            data_dir=printable(str(state.settings.data_dir)),
            administrator=self._asker.administrator,
            paused=node.nvml.paused,
            driver_version=node.nvml.driver_version,
            sources=node.sources,
            gpus=tuple(
                gpu if self._asker.administrator else only_processes(gpu, pids)
                for gpu in node.nvml.gpus
            ),
            host=node.host,
            jobs=tuple(
                JobStatus(
                    job_of(processes),
                    tuple(map(_process_status, processes)),
                    tuple(local.triggers),
                    local.capturing,
                    local.cause,
                )
                for local, processes in visible
            ),
            notices=tuple(notices),
            store_error=state.storage.error,
            disk_free_bytes=state.storage.free_bytes,
        )

    def select(self, target: Target) -> list[tuple[LocalJob, list[Process]]]:
        """The asker's processes that match, by job."""
        gpus = None if target.gpu is None else self._state.node.find_gpu(target.gpu)
        found = []
        for job_id, local in self._state.registry.jobs.items():
            own = [process for process in local.processes if self._asker.may_see(process.job)]
            on_the_gpu = gpus is None or any(gpus.intersection(process.gpus) for process in own)
            matching = [process for process in own if target.pid in (None, process.pid)]
            if matching and on_the_gpu and target.job in (None, job_id):
                found.append((local, matching))
        return found

    async def wait_until_free(self, target: Target) -> None:
        """Until no job that matches is being captured."""
        while busy := [local.capturing for local, _ in self.select(target) if local.capturing]:
            await self._state.captures.wait(busy[0])

    def start_captures(self, target: Target, options: CaptureOptions) -> list[str]:
        """One for each job that matches. Returns their ids."""
        chosen = self.select(target)
        if not chosen:
            raise UnderrunError(self.why_no_match(target))
        idle = [(local, processes) for local, processes in chosen if not local.capturing]
        _, own = chosen[0]
        name = own[0].job.user or self._owner
        reason = f"asked for by {'an administrator' if self._owner is None else name}"
        start = self._state.captures.start
        return [start(local, some, "manual", reason, options) for local, some in idle or chosen]

    def why_no_match(self, target: Target) -> str:
        known = [
            f"{process.pid} (job {process.job.id})"
            for _, processes in self.select(Target())
            for process in processes
        ]
        whose = "" if self._asker.administrator else " of yours"
        if target.pid is not None:
            problem = f"Process {target.pid} is not a registered process{whose}."
            remedy = f"`underrun doctor --pid {target.pid}` says why."
        else:
            place = f" in job {target.job}" if target.job else ""
            place += f" on GPU {target.gpu}" if target.gpu else ""
            problem = f"There is no registered process{whose}{printable(place)}."
            remedy = "A job started with `underrun run --` registers at its first step."
        more = ", …" if len(known) > _MOST_NAMED else ""
        return f"{problem} {remedy} Registered: {', '.join(known[:_MOST_NAMED]) or 'none'}{more}."

    async def captures(self, limit: int | None, job_id: str | None = None) -> list[Capture]:
        return await self._state.storage.do(lambda store: store.list(self._owner, limit, job_id))

    async def capture(self, capture_id: str) -> Capture:
        if found := await self._state.storage.do(lambda store: store.get(capture_id, self._owner)):
            return found
        raise UnderrunError(
            f"No single capture matches '{printable(capture_id)}'. `underrun list` shows the ids."
        )

    async def file(self, capture_id: str, name: str) -> Path:
        """Only a name that the capture's own record holds, so no peer picks a path."""
        capture = await self.capture(capture_id)
        names = [name for process in capture.processes for name in process.files.values()]
        if capture.state == "done":
            names += [ANALYSIS_FILE, CONTEXT_FILE]
        if name not in names:
            state = f"It is {capture.state}: {capture.reason}" if capture.state != "done" else ""
            raise UnderrunError(f"Capture {capture.id} has no {printable(name)}. {state}".strip())
        return await self._state.storage.do(lambda store: store.file(capture.id, name))

    async def read(self, capture_id: str, name: str) -> AsyncIterator[bytes]:
        """The chunks of a `file`."""
        return self._state.storage.read(await self.file(capture_id, name))

    async def set_paused(self, paused: bool) -> None:
        if not self._asker.administrator:
            raise UnderrunError(
                "Only root or the daemon's user, outside any container, may pause or resume it."
            )
        if paused:
            await self._state.node.nvml.pause()
        else:
            self._state.node.nvml.resume()


def _process_status(process: Process) -> ProcessStatus:
    progress, report = process.current_progress(), process.report
    return ProcessStatus(
        pid=process.pid,
        state="silent" if process.silent
        else "evaluating" if progress.evaluating
        else "training" if progress.steps
        else "starting",
        rank=report.rank,
        world_size=report.world_size,
        gpus=process.gpus,
        steps=progress.steps,
        step_age_s=progress.step_age_s,
        step_quantiles_s=progress.step_quantiles_s,
        samples_per_second=process.samples_per_second,
        torch=process.torch,
        problems=report.problems,
    )  # fmt: skip
