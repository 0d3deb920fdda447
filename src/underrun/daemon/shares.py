"""This node's part in capturing a job that spans several. `gateway.job` drives it."""

import asyncio
import gzip
import socket
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec
from aiohttp import web
from msgspec.structs import replace

from underrun import stored
from underrun.daemon import orders
from underrun.daemon.alerts import Alerts
from underrun.daemon.api import named_capture
from underrun.daemon.captures import ANALYSIS_TIMEOUT_S, new_id
from underrun.daemon.children import run_child
from underrun.daemon.control import Control
from underrun.daemon.registry import LocalJob
from underrun.daemon.state import State
from underrun.daemon.webhook import Webhook
from underrun.errors import UnderrunError
from underrun.records.captures import ANALYSIS_FILE, Capture, Verdict
from underrun.records.cluster import (
    JOINING_FILE,
    POLL_S,
    Alarm,
    Conclusion,
    Order,
    Share,
    Survey,
    reason_for,
)
from underrun.records.messages import CaptureOptions, Target
from underrun.text import counted
from underrun.web.server import Refusal, json_response, read_chunk, read_json

MAX_JOINING_BYTES = 256 * 2**20
JOINING_TIMEOUT_S = 120.0
MAX_LEAD_S, MAX_LEAD_STEPS = 120.0, 10
"""An ordered start step that is further ahead than both would only keep the job waiting."""
_Fields = dict[str, msgspec.Raw]


class _Judged(msgspec.Struct):
    """Enough of an `Analysis` to tell it from other JSON."""

    verdict: Verdict


class Shares:
    def __init__(self, state: State, control: Control, alerts: Alerts, webhook: Webhook) -> None:
        self._state, self._control, self._alerts, self._webhook = state, control, alerts, webhook
        self._joining = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/v1/shares/survey", self._survey),
            web.post("/api/v1/shares/order", self._order),
            web.post("/api/v1/shares/conclusion", self._conclude),
            web.get("/api/v1/shares/{id}/summary", self._summary),
            web.post("/api/v1/shares/{id}/join", self._join),
        ]

    async def _survey(self, request: web.Request) -> web.Response:
        survey = await read_json(request, Survey)
        found = self._control.select(Target(job=survey.job_id))
        return json_response([self._share(local, survey) for local, _ in found])

    def _share(self, local: LocalJob, survey: Survey) -> Share:
        processes, options = local.processes, survey.options
        uuids = {uuid for process in processes for uuid in process.gpus}
        gpus = [gpu for uuid in uuids if (gpu := self._state.node.gpu(uuid))]
        share = Share(
            job_id=local.job.id,
            node=socket.gethostname(),
            ranks=tuple(sorted(p.report.rank for p in processes if p.report.rank is not None)),
            gpus=tuple(uuids.union(*((gpu.uuid, str(gpu.index)) for gpu in gpus))),
            held=self._why_blocked(local, survey.alarm),
            alerted=self._alerts.captured(local) if survey.alarm else {},
        )
        step_s = _step_s(local)
        if step_s <= 0 or any((process.report.world_size or 1) == 1 for process in processes):
            return share
        chosen = options.steps is not None or options.duration_s is not None
        start_step = orders.start_step(processes, chosen, time.monotonic())
        return replace(share, start_step=start_step, step_s=step_s)

    def _why_blocked(self, local: LocalJob, alarm: Alarm | None) -> str | None:
        if alarm:
            return self._alerts.why_blocked(local, alarm)
        return local.capturing and f"capture {local.capturing} is under way"

    async def _order(self, request: web.Request) -> web.Response:
        order = await read_json(request, Order)
        if not (local := self._state.registry.jobs.get(order.job_id)):
            raise Refusal(404, "the job has left it")
        if held := self._why_blocked(local, order.alarm):
            raise Refusal(409, held)
        reason = reason_for(order.alarm)
        if order.nodes > 1:
            reason += f"; this is one of the job's {counted(order.nodes, 'node')}"
        options = _within_reach(order.options, local)
        if order.alarm:
            capture_id = self._alerts.capture(local, order.alarm, reason, options)
        else:
            start = self._state.captures.start
            capture_id = start(local, local.processes, "manual", reason, options)
        if order.nodes > 1:
            self._webhook.parts.add(capture_id)
        return json_response(capture_id, 202)

    async def _summary(self, request: web.Request) -> web.Response:
        """Answers within `POLL_S` either way, so that the asker can tell slow from dead."""
        captures, capture_id = self._state.captures, request.match_info["id"]
        if captures.is_under_way(capture_id):
            done, _ = await asyncio.wait([captures.wait(capture_id)], timeout=POLL_S)
            if not done:
                return web.Response(status=204)
        capture = await named_capture(self._control, request)
        if capture.state != "done":
            raise Refusal(409, f"its capture failed: {capture.reason}")
        path = await self._control.file(capture.id, ANALYSIS_FILE)
        return web.Response(body=await self._state.storage.do(lambda _: _summarize(capture, path)))

    async def _join(self, request: web.Request) -> web.Response:
        own, now = await named_capture(self._control, request), time.time()
        capture = Capture(
            new_id(now), own.trigger, "recording", own.reason, now, own.job, own.pids, own.node
        )
        storage = self._state.storage
        try:
            await storage.change(lambda store: store.save(capture))
            await self._receive(request, capture.id)
            capture = await self._combine(capture)
            await storage.change(lambda store: store.save(capture))
        except UnderrunError as error:
            reason = f"Joining the nodes' captures failed: {str(error).rstrip('.')}."
            capture = replace(capture, state="failed", reason=reason, verdict=None)
            storage.change_later(lambda store: store.save(capture))
        self._webhook.tell(capture)
        return json_response(capture)

    async def _receive(self, request: web.Request, capture_id: str) -> None:
        """Straight to the disk, as a large job's summaries would not fit in the daemon."""
        deadline = asyncio.get_running_loop().time() + JOINING_TIMEOUT_S

        async def chunks() -> AsyncIterator[bytes]:
            while chunk := await read_chunk(request, MAX_JOINING_BYTES, deadline):
                yield chunk

        await self._state.storage.write(capture_id, JOINING_FILE, chunks())

    async def _combine(self, capture: Capture) -> Capture:
        directory = await self._state.storage.do(lambda store: store.directory(capture.id))
        command = (sys.executable, "-m", "underrun.daemon.join", str(directory.absolute()))
        async with self._joining:
            record = msgspec.json.encode(capture)
            child = run_child(*command, stdin=record, timeout_s=ANALYSIS_TIMEOUT_S)
            output = await self._state.storage.thread.unless_hung(child)
        return msgspec.json.decode(output, type=Capture)

    async def _conclude(self, request: web.Request) -> web.Response:
        conclusion = await read_json(request, Conclusion)
        if local := self._state.registry.jobs.get(conclusion.job_id):
            self._state.causes.take_verdict(local, conclusion.cause)
        return web.Response(status=204)


def _step_s(local: LocalJob) -> float:
    """Of its fastest process, or 0 while that is unknown."""
    return min(filter(None, (process.usual_step_s for process in local.processes)), default=0)


def _within_reach(options: CaptureOptions, local: LocalJob) -> CaptureOptions:
    lead = (options.start_step or 0) - max(process.progress.steps for process in local.processes)
    if lead <= MAX_LEAD_STEPS or 0 < lead * _step_s(local) <= MAX_LEAD_S:
        return options
    return replace(options, start_step=None)


def _summarize(capture: Capture, path: Path) -> bytes:
    """A gzipped `Summary`. Fields are passed on undecoded, which costs the daemon no memory."""
    try:
        whole = stored.decode(path.name, path, msgspec.Raw)
        with stored.explained(path.name):
            msgspec.json.decode(whole, type=_Judged)
            analysis = _without_timelines(whole)
    except UnderrunError as error:
        raise Refusal(410, stored.analysis_lost(capture, error)) from None
    return gzip.compress(msgspec.json.encode({"capture": capture, "analysis": analysis}))


def _without_timelines(analysis: msgspec.Raw) -> dict[str, object]:
    fields = msgspec.json.decode(analysis, type=_Fields)
    fields.pop("timeline", None)
    if "ranks" not in fields:
        return {**fields}
    ranks = msgspec.json.decode(fields["ranks"], type=list[msgspec.Raw])
    return {**fields, "ranks": [_without_timelines(rank) for rank in ranks]}
