"""A capture's life: order it, collect the evidence, have it analysed, store the verdict."""

import asyncio
import gzip
import logging
import secrets
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from underrun.daemon import orders, pyspy
from underrun.daemon.children import run_child
from underrun.daemon.node import Node
from underrun.daemon.registry import Delivery, LocalJob, Process, job_of
from underrun.daemon.storage import Storage
from underrun.errors import UnderrunError
from underrun.monitor.settings import Settings
from underrun.protocol import MAX_CAPTURE_S, Message
from underrun.records.captures import (
    ANALYSIS_FILE,
    CONTEXT_FILE,
    Capture,
    CapturedProcess,
    Trigger,
    Verdict,
)
from underrun.records.causes import Cause
from underrun.records.messages import Captured, CaptureOptions
from underrun.text import duration, printable
from underrun.triggers.base import Judgement

log = logging.getLogger(__name__)

ANALYSES_AT_ONCE = 2
ANALYSIS_TIMEOUT_S = 300.0
PATIENCES = 12
"""An agent may wait this many times for a step, over its attempts, before it must deliver."""


def new_id(now: float) -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{secrets.token_hex(3)}"


class Captures:
    def __init__(self, settings: Callable[[], Settings], node: Node, storage: Storage) -> None:
        self.done: Counter[Trigger] = Counter()
        self.failed: Counter[Trigger] = Counter()
        self.verdicts: Counter[Cause] = Counter()
        self.pause_s = 0.0
        self.listeners: list[Callable[[Capture], None]] = []
        """Told of each capture as it ends."""
        self._settings, self._node, self._storage = settings, node, storage
        self._analyses = asyncio.Semaphore(ANALYSES_AT_ONCE)
        self._running: dict[str, asyncio.Task[Capture]] = {}

    def start(
        self,
        local: LocalJob,
        processes: list[Process],
        trigger: Trigger,
        reason: str,
        options: CaptureOptions,
        judgement: Judgement | None = None,
    ) -> str:
        """Returns the capture's id, for `wait`."""
        if local.capturing:
            raise UnderrunError(
                f"Job {local.job.id} is being captured already. Try again in a moment, "
                f"or see `underrun show {local.capturing}`."
            )
        self._storage.thread.refuse_if_hung()
        now = time.time()
        capture_id = new_id(now)
        pids = tuple(process.pid for process in processes)
        job, node = job_of(processes), socket.gethostname()
        capture = Capture(capture_id, trigger, "recording", reason, now, job, pids, node)
        log.info("Capture %s of job %s (%s): %s", capture_id, job.id, trigger, printable(reason))
        local.capturing = capture_id
        run = self._run(capture, local, list(processes), options, judgement)
        self._running[capture_id] = asyncio.create_task(run)
        return capture_id

    def is_under_way(self, capture_id: str) -> bool:
        return capture_id in self._running

    def wait(self, capture_id: str) -> "asyncio.Future[Capture]":
        """For a capture that is under way. It goes on if the waiter gives up."""
        return asyncio.shield(self._running[capture_id])

    async def close(self) -> None:
        """The store marks what was under way as failed when it is next opened."""
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _run(
        self,
        capture: Capture,
        local: LocalJob,
        processes: list[Process],
        options: CaptureOptions,
        judgement: Judgement | None,
    ) -> Capture:
        try:
            await self._save(capture)
            capture = await self._record(capture, processes, options, judgement)
            if not any(process.files for process in capture.processes):
                notes = dict.fromkeys(filter(None, (p.note for p in capture.processes)))
                raise UnderrunError(f"Nothing was recorded: {'; '.join(notes)}.")
            await self._save(capture)
            capture = replace(capture, state="done", verdict=await self._analyse(capture))
            await self._save(capture)
        except Exception as error:
            if not isinstance(error, UnderrunError):
                log.exception("Capture %s met a bug", capture.id)
            capture = replace(capture, state="failed", reason=str(error), verdict=None)
            self._storage.change_later(lambda store: store.save(capture))
        await self._storage.prune(self._settings().retention)
        local.capturing = None
        del self._running[capture.id]
        self._conclude(capture)
        return capture

    async def _record(
        self,
        capture: Capture,
        processes: list[Process],
        options: CaptureOptions,
        judgement: Judgement | None,
    ) -> Capture:
        settings, now = self._settings(), time.monotonic()
        order = orders.order(processes, capture.trigger, options, settings.capture.steps, now)
        order["id"] = capture.id
        paces = [pace for process in processes if (pace := process.watch.step_rate.baseline)]
        gifts = await asyncio.gather(*(self._collect(process, order) for process in processes))
        for process in processes:
            self._node.sample_process(process, time.monotonic(), settings.triggers)
        context = replace(
            self._node.context(processes),
            window_s=judgement.window_s if judgement else None,
            growth=judgement.growth if judgement else None,
            baseline_step_s=1 / max(paces) if paces else None,
            silent={process.pid: process.why_silent() for process in processes if process.silent},
        )
        await self._storage.change(
            lambda store: store.write(
                capture.id, CONTEXT_FILE, gzip.compress(msgspec.json.encode(context), 3)
            )
        )
        return replace(capture, processes=tuple(gifts))

    async def _collect(self, process: Process, order: Message) -> CapturedProcess:
        delivery = Delivery(order["id"], asyncio.get_running_loop().create_future())
        process.delivery = delivery
        try:
            if process.gone:
                delivery.settle(process.why_gone())
            else:
                process.send(order)
            result = await self._await_delivery(process, delivery, order)
        finally:
            process.delivery = None
        gift = CapturedProcess(process.pid, process.report.rank, process.gpus, delivery.files)
        if isinstance(result, str):
            return replace(gift, note=result)
        notes = [result.note and printable(result.note)]
        if (late := (result.first_step or 0) - order["start_step"]) > 0 and order["start_step"]:
            notes.append(f"began {late} steps after the one agreed, {order['start_step']}")
        return replace(
            gift,
            first_step=result.first_step,
            steps=result.steps if "trace" in delivery.files else 0,
            pause_s=result.pause_s,
            note="; ".join(filter(None, notes)) or None,
        )

    async def _await_delivery(
        self, process: Process, delivery: Delivery, order: Message
    ) -> Captured | str:
        limit_s = PATIENCES * order["patience_s"] + MAX_CAPTURE_S
        deadline = time.monotonic() + limit_s
        while not delivery.result.done():
            if process.silent and (not order["steps"] or process.silent_s > order["patience_s"]):
                return await self._spy_on(process, delivery)
            if time.monotonic() > deadline:
                return f"process {process.pid} delivered nothing in {duration(limit_s)}"
            await asyncio.wait([delivery.result], timeout=1)
        return delivery.result.result()

    async def _spy_on(self, process: Process, delivery: Delivery) -> str:
        name = process.file_name("recording")
        if not self._is_alive(process):
            return process.why_gone()
        try:
            data = await pyspy.record(process.pid, process.report.rank, process.progress.steps)
            if not self._is_alive(process):  # Its pid may be somebody else's by now.
                return process.why_gone()
            await self._storage.change(lambda store: store.write(delivery.capture_id, name, data))
        except UnderrunError as error:
            return f"{process.why_silent()}; {error}"
        delivery.files["recording"] = name
        return f"{process.why_silent()}; its stacks are from py-spy"

    def _is_alive(self, process: Process) -> bool:
        self._node.sample_process(process, time.monotonic(), self._settings().triggers)
        return process.usage is not None

    async def _analyse(self, capture: Capture) -> Verdict:
        directory = await self._storage.do(lambda store: store.directory(capture.id))
        command = (sys.executable, "-m", "underrun.daemon.examine", str(directory.absolute()))
        try:
            async with self._analyses:
                record = msgspec.json.encode(capture)
                child = run_child(*command, stdin=record, timeout_s=ANALYSIS_TIMEOUT_S)
                output = await self._storage.thread.unless_hung(child)
        except UnderrunError as error:
            raise UnderrunError(
                f"The analysis failed: {str(error).rstrip('.')}. "
                f"The evidence is kept: see `underrun export {capture.id} DIR`."
            ) from error
        verdict, _, analysis = output.partition(b"\n")
        await self._storage.change(lambda store: store.write(capture.id, ANALYSIS_FILE, analysis))
        return msgspec.json.decode(verdict, type=Verdict)

    async def _save(self, capture: Capture) -> None:
        await self._storage.change(lambda store: store.save(capture))

    def _conclude(self, capture: Capture) -> None:
        self.pause_s += sum(process.pause_s or 0.0 for process in capture.processes)
        if verdict := capture.verdict:
            self.done[capture.trigger] += 1
            self.verdicts[verdict.cause] += 1
            log.info("Capture %s: %s. %s", capture.id, verdict.cause, printable(verdict.summary))
        else:
            self.failed[capture.trigger] += 1
            log.warning("Capture %s failed: %s", capture.id, printable(capture.reason))
        for listener in self.listeners:
            listener(capture)
