"""The gateway's routes. `docs/gateway.md` describes them."""

import asyncio
import logging
from collections import defaultdict

from aiohttp import web

from underrun.gateway.directory import Directory, is_index
from underrun.gateway.http_client import Link
from underrun.gateway.job import JobCapture
from underrun.gateway.survey import Findings, Surveys
from underrun.records.captures import Capture
from underrun.records.cluster import CaptureRequest, Outcome
from underrun.records.messages import CaptureOptions, Target
from underrun.settings.gateway import GatewaySettings
from underrun.text import printable
from underrun.web import alerts
from underrun.web.server import Refusal, json_response, read_json

log = logging.getLogger(__name__)

MAX_ALERTS_BYTES = 8 * 2**20
"""About 10,000 alerts, one for each GPU of a large cluster."""
LOOKUPS_AT_ONCE = 16
MAX_UNDER_WAY = 256
"""Jobs that are being captured at once."""


class Lookup:
    """Serves one request, during which each daemon is asked for its jobs once."""

    def __init__(self, directory: Directory, surveys: Surveys) -> None:
        self._directory, self._surveys = directory, surveys

    async def jobs(self, target: Target, instance: str | None = None) -> list[str]:
        """Their ids. Raises `Refusal` if there are none."""
        if target.job is not None:
            return [target.job]
        urls = await self._directory.locate(target, instance)
        if is_index(target) and len(urls) > 1:
            raise Refusal(400, f"Many nodes have a GPU {target.gpu}. Name it by its UUID.")
        findings = await self._surveys.of(urls)
        if found := findings.jobs_by_gpu.get(target.gpu or ""):
            return found
        if urls and len(findings.failed) == len(urls):
            raise Refusal(502, f"{urls[0]}: {findings.failed[0].failure}.")
        raise Refusal(404, printable(f"No registered process was found on GPU {target.gpu}."))

    async def findings(self, job_id: str) -> Findings:
        """Of the daemons that may have the job. Raises `Refusal` if there are none."""
        if not (urls := await self._directory.locate(Target(job=job_id))):
            job_id = printable(job_id)
            raise Refusal(404, f"Prometheus knows no daemon with job {job_id}. Check its id.")
        return await self._surveys.of(urls)


class Routes:
    def __init__(self, settings: GatewaySettings, daemons: Link, prometheus: Link) -> None:
        self.under_way: set[asyncio.Task[Capture]] = set()
        self._settings, self._daemons, self._prometheus = settings, daemons, prometheus
        self._slots = asyncio.Semaphore(LOOKUPS_AT_ONCE)

    def all(self) -> list[web.RouteDef]:
        return [
            web.get("/-/healthy", self._health),
            web.get("/-/ready", self._health),
            web.get("/api/v1/daemons", self._locate),
            web.post("/api/v1/captures", self._capture),
            web.post("/api/v1/alerts", self._alert),
        ]

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="OK\n")

    async def _locate(self, request: web.Request) -> web.Response:
        target = Target(job=request.query.get("job_id"), gpu=request.query.get("gpu"))
        if bool(target.job) == bool(target.gpu):
            raise Refusal(400, "Give one of job_id and gpu.")
        return json_response(await Directory(self._settings, self._prometheus).locate(target))

    async def _capture(self, request: web.Request) -> web.Response:
        wanted = await read_json(request, CaptureRequest)
        lookup = self._lookup(wanted.options)
        if wanted.pid is not None:
            raise Refusal(400, "A pid means something only on its node. Give job_id or gpu.")
        jobs = [
            JobCapture(self._daemons, id_, wanted.options)
            for id_ in await lookup.jobs(wanted.target)
        ]
        started = await asyncio.gather(*(self._start(job, lookup) for job in jobs))
        return json_response(await asyncio.gather(*(asyncio.shield(task) for _, task in started)))

    async def _alert(self, request: web.Request) -> web.Response:
        """Answers once the captures have begun, as Alertmanager does not wait long."""
        notification = await read_json(request, alerts.Notification, MAX_ALERTS_BYTES)
        aimed, outcomes = notification.sort()
        lookup = self._lookup(CaptureOptions(), for_alerts=True)
        by_job: dict[str, list[alerts.Alert]] = defaultdict(list)
        troubles: list[Refusal] = []

        def pass_over(name: str, job_id: str | None, refusal: Refusal) -> None:
            outcomes.append(Outcome(name, job_id, reason=str(refusal)))
            if refusal.status >= 500:
                troubles.append(refusal)

        async def aim(target: Target, alert: alerts.Alert) -> None:
            instance = alert.labels.get("instance") if is_index(target) else None
            try:
                async with self._slots:
                    for job_id in await lookup.jobs(target, instance):
                        by_job[job_id].append(alert)
            except Refusal as refusal:
                pass_over(alert.name, None, refusal)

        async def fire(job_id: str, some: list[alerts.Alert]) -> None:
            alarm = alerts.alarm(some)
            try:
                job = JobCapture(self._daemons, job_id, CaptureOptions(), alarm)
                outcomes.append(Outcome(alarm.name, job_id, (await self._start(job, lookup))[0]))
            except Refusal as refusal:
                pass_over(alarm.name, job_id, refusal)

        await asyncio.gather(*(aim(target, one) for target, some in aimed.items() for one in some))
        await asyncio.gather(*(fire(job_id, some) for job_id, some in by_job.items()))
        return alerts.answer(outcomes, try_again=bool(troubles))

    def _lookup(self, options: CaptureOptions, for_alerts: bool = False) -> Lookup:
        surveys = Surveys(self._daemons, options, for_alerts)
        return Lookup(Directory(self._settings, self._prometheus), surveys)

    async def _start(self, job: JobCapture, lookup: Lookup) -> "tuple[str, asyncio.Task[Capture]]":
        """The capture goes on whether or not anybody waits for it."""
        async with self._slots:
            if len(self.under_way) >= MAX_UNDER_WAY:
                raise Refusal(503, f"{MAX_UNDER_WAY} jobs are being captured. Try again later.")
            first_id = await job.start(await lookup.findings(job.job_id))
        log.info("Capturing job %s", printable(job.job_id))
        task = asyncio.create_task(job.finish())
        self.under_way.add(task)
        task.add_done_callback(self._conclude)
        return first_id, task

    def _conclude(self, task: "asyncio.Task[Capture]") -> None:
        self.under_way.remove(task)
        if task.cancelled():
            return
        if error := task.exception():
            log.warning("%s", error, exc_info=None if isinstance(error, Refusal) else error)
            return
        capture = task.result()
        outcome = capture.verdict.cause if capture.verdict else capture.reason
        log.info(
            printable(f"Capture {capture.id} of job {capture.job.id} on {capture.node}: {outcome}")
        )
