"""This node's part in capturing a job that spans several. `gateway.job` drives it."""

import asyncio
import gzip
import socket
from pathlib import Path

import msgspec
from aiohttp import web
from msgspec.structs import replace

from underrun import stored
from underrun.daemon.alerts import Alerts
from underrun.daemon.api import named_capture
from underrun.daemon.webhook import WebhookSender
from underrun.errors import UnderrunError
from underrun.monitor.capture_request import CapturePlan, start_step
from underrun.monitor.control import Control
from underrun.monitor.core import Monitor
from underrun.monitor.registry import LocalJob
from underrun.records.captures import ANALYSIS_FILE, Capture, Verdict
from underrun.records.cluster import (
    POLL_S,
    JobAlerts,
    JobCause,
    JobQuery,
    NodeJob,
    NodeRequest,
    reason_for,
)
from underrun.records.messages import CaptureOptions, Target
from underrun.text import counted
from underrun.web.server import Refusal, json_response, read_chunks, read_json

MAX_JOINING_BYTES = 256 * 2**20
JOINING_TIMEOUT_S = 120.0
MAX_LEAD_S, MAX_LEAD_STEPS = 120.0, 10
"""An ordered start step that is further ahead than both would only keep the job waiting."""
_Fields = dict[str, msgspec.Raw]


class _Judged(msgspec.Struct):
    """Enough of an `Analysis` to tell it from other JSON."""

    verdict: Verdict


class ClusterRoutes:
    """The routes that a gateway calls."""

    def __init__(
        self, monitor: Monitor, control: Control, alerts: Alerts, webhook: WebhookSender
    ) -> None:
        self._monitor, self._control, self._alerts, self._webhook = (
            monitor,
            control,
            alerts,
            webhook,
        )

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/v1/shares/survey", self._survey),
            web.post("/api/v1/shares/order", self._order),
            web.post("/api/v1/shares/conclusion", self._conclude),
            web.get("/api/v1/shares/{id}/summary", self._summary),
            web.post("/api/v1/shares/{id}/join", self._join),
        ]

    async def _survey(self, request: web.Request) -> web.Response:
        survey = await read_json(request, JobQuery)
        found = self._control.select(Target(job=survey.job_id))
        return json_response([self._share(local, survey) for local, _ in found])

    def _share(self, local: LocalJob, survey: JobQuery) -> NodeJob:
        processes, step_s = local.processes, _step_s(local)
        names = {uuid for process in processes for uuid in process.gpus}
        for process in processes:
            for gpu in self._monitor.node.gpus_of(process):
                names |= {gpu.uuid, str(gpu.index)}
        aligned = step_s > 0 and all(process.is_distributed for process in processes)
        return NodeJob(
            job_id=local.job.id,
            node=socket.gethostname(),
            ranks=tuple(sorted(p.report.rank for p in processes if p.report.rank is not None)),
            gpus=tuple(names),
            held=self._why_blocked(local, survey.alarm),
            alerted=self._alerts.captured(local) if survey.alarm else {},
            start_step=start_step(processes, survey.options) if aligned else None,
            step_s=step_s if aligned else None,
        )

    def _why_blocked(self, local: LocalJob, alarm: JobAlerts | None) -> str | None:
        if alarm:
            return self._alerts.why_blocked(local, alarm)
        return local.capturing and f"capture {local.capturing} is under way"

    async def _order(self, request: web.Request) -> web.Response:
        order = await read_json(request, NodeRequest)
        if not (local := self._monitor.registry.with_agent(order.job_id)):
            raise Refusal(404, "the job has left it")
        if held := self._why_blocked(local, order.alarm):
            raise Refusal(409, held)
        reason = reason_for(order.alarm)
        if order.nodes > 1:
            reason += f"; this is one of the job's {counted(order.nodes, 'node')}"
        trigger = "alert" if order.alarm else "manual"
        plan = CapturePlan(trigger, reason, _within_reach(order.options, local))
        if order.alarm:
            capture_id = self._alerts.capture(local, order.alarm, plan)
        else:
            capture_id = self._monitor.captures.start(local, plan)
        if order.nodes > 1:
            self._webhook.parts.add(capture_id)
        return json_response(capture_id, 202)

    async def _summary(self, request: web.Request) -> web.Response:
        """Answers within `POLL_S` either way, so that the asker can tell slow from dead."""
        captures, capture_id = self._monitor.captures, request.match_info["id"]
        if capture_id in captures.under_way:
            done, _ = await asyncio.wait([captures.wait(capture_id)], timeout=POLL_S)
            if not done:
                return web.Response(status=204)
        capture = await named_capture(self._control, request)
        if capture.state != "done":
            raise Refusal(409, f"its capture failed: {capture.reason}")
        path = await self._control.file(capture.id, ANALYSIS_FILE)
        return web.Response(
            body=await self._monitor.storage.do(lambda _: _summarize(capture, path))
        )

    async def _join(self, request: web.Request) -> web.Response:
        own = await named_capture(self._control, request)
        body = read_chunks(request, MAX_JOINING_BYTES, JOINING_TIMEOUT_S)
        local = self._monitor.registry.jobs.get(own.job.id)
        capture = await self._monitor.captures.join(own, local, body)
        self._webhook.post(capture)
        return json_response(capture)

    async def _conclude(self, request: web.Request) -> web.Response:
        conclusion = await read_json(request, JobCause)
        if local := self._monitor.registry.with_agent(conclusion.job_id):
            self._monitor.causes.take_verdict(local, conclusion.cause)
        return web.Response(status=204)


def _step_s(local: LocalJob) -> float:
    """Of its fastest process, or 0 while that is unknown."""
    return min(filter(None, (p.progress.recent_step_s for p in local.processes)), default=0)


def _within_reach(options: CaptureOptions, local: LocalJob) -> CaptureOptions:
    lead = (options.start_step or 0) - max(process.progress.steps for process in local.processes)
    if lead <= MAX_LEAD_STEPS or 0 < lead * _step_s(local) <= MAX_LEAD_S:
        return options
    return replace(options, start_step=None)


def _summarize(capture: Capture, path: Path) -> bytes:
    """A gzipped `NodeSummary`. Fields are passed on undecoded, which costs the daemon no memory."""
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
