"""Asks daemons what jobs they have: each daemon once for a request, however many jobs it names."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass, field

from underrun.gateway.http_client import Failure, Link
from underrun.records.cluster import Alarm, Share, Survey
from underrun.records.messages import CaptureOptions

_ANY_ALERT = Alarm("any", ())


@dataclass(frozen=True)
class Answer:
    url: str
    asked_at: float
    took_s: float
    shares: list[Share]
    failure: str | None = None


@dataclass
class Findings:
    """What a set of daemons said."""

    asked: int
    failed: list[Answer] = field(default_factory=list)
    by_job: dict[str, list[tuple[Answer, Share]]] = field(default_factory=lambda: defaultdict(list))
    jobs_by_gpu: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


class Surveys:
    """Serves one request. Captures `for_alerts` are subject to cooldown and budget."""

    def __init__(self, link: Link, options: CaptureOptions, for_alerts: bool = False) -> None:
        self._link = link
        self._survey = Survey(options=options, alarm=_ANY_ALERT if for_alerts else None)
        self._answers: dict[str, asyncio.Task[Answer]] = {}
        self._findings: dict[tuple[str, ...], asyncio.Task[Findings]] = {}

    async def of(self, urls: tuple[str, ...]) -> Findings:
        if urls not in self._findings:
            self._findings[urls] = asyncio.create_task(self._gather(urls))
        return await self._findings[urls]

    async def _gather(self, urls: tuple[str, ...]) -> Findings:
        for url in urls:
            if url not in self._answers:
                self._answers[url] = asyncio.create_task(self._ask(url))
        findings = Findings(len(urls))
        for answer in await asyncio.gather(*(self._answers[url] for url in urls)):
            if answer.failure is not None:
                findings.failed.append(answer)
            for share in {share.job_id: share for share in answer.shares}.values():
                findings.by_job[share.job_id].append((answer, share))
                for gpu in share.gpus:
                    findings.jobs_by_gpu[gpu].append(share.job_id)
        return findings

    async def _ask(self, url: str) -> Answer:
        asked_at, shares, note = time.monotonic(), [], None
        try:
            shares = await self._link.ask(f"{url}/api/v1/shares/survey", list[Share], self._survey)
        except Failure as failure:
            note = str(failure)
        return Answer(url, asked_at, time.monotonic() - asked_at, shares, note)
