"""Captures every rank of a job over the same steps, and has the nodes' summaries joined."""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from underrun.gateway.http_client import Failure, Link
from underrun.gateway.steps import agree
from underrun.gateway.survey import Findings
from underrun.records.captures import Capture, CapturedNode
from underrun.records.cluster import (
    POLL_S,
    Alarm,
    Conclusion,
    Joining,
    Order,
    Share,
    describe,
)
from underrun.records.messages import CaptureOptions
from underrun.text import counted, duration, printable
from underrun.web.server import Refusal

MAX_WAIT_S = 3600.0
"""For a node's capture. Its daemon gives up far sooner, unless steps take many minutes."""
JOINING_S = 420.0
ATTEMPTS = 3


@dataclass
class _Node:
    url: str
    share: Share | None = None
    capture_id: str | None = None
    summary: bytes = b""
    note: str | None = None

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.share.ranks if self.share else ()

    def record(self) -> CapturedNode:
        name = self.share.node if self.share else None
        return CapturedNode(self.url, name, self.ranks, self.capture_id, self.note)

    def route(self, pattern: str) -> str:
        return f"{self.url}/api/v1/{pattern.format(id=quote(self.capture_id or '', safe=''))}"


class JobCapture:
    """`start`, then `finish`. Both raise `Refusal`."""

    def __init__(
        self, link: Link, job_id: str, options: CaptureOptions, alarm: Alarm | None = None
    ):
        self.job_id = job_id
        self._link, self._options, self._alarm = link, options, alarm
        self._nodes: list[_Node] = []
        """Those that hold the job, lowest rank first, then those that did not say."""

    async def start(self, findings: Findings) -> str:
        """Returns once every node has its order, with the id of the first one's capture."""
        holders = sorted(
            findings.by_job.get(self.job_id, ()),
            key=lambda holder: (min(holder[1].ranks, default=math.inf), holder[0].url),
        )
        if not holders:
            raise self._nothing_found(findings)
        answers, shares = zip(*holders, strict=True)
        for share in shares:
            if held := self._held_back(share):
                raise Refusal(409, printable(f"On {share.node}, {held}."))
        self._nodes = [_Node(answer.url, share) for answer, share in holders]
        self._nodes += [_Node(answer.url, note=answer.failure) for answer in findings.failed]
        # The two rounds of orders are still to come.
        late_s = time.monotonic() - min(answer.asked_at for answer in answers)
        late_s += 2 * max(answer.took_s for answer in answers)
        first, *rest = zip(self._nodes, agree(shares, late_s), strict=False)
        # The first node goes alone, so that of two gateways with one alert only one goes on.
        if await self._order(*first) == 409:
            raise Refusal(409, printable(f"On {shares[0].node}, {self._nodes[0].note}."))
        await asyncio.gather(*(self._order(node, step) for node, step in rest))
        if started := next((node.capture_id for node in self._nodes if node.capture_id), None):
            return started
        raise self._nothing_given()

    async def finish(self) -> Capture:
        started = [node for node in self._nodes if node.capture_id]
        await asyncio.gather(*map(self._collect, started))
        if len(self._nodes) == 1:
            with contextlib.suppress(Failure):
                return await self._link.ask(
                    started[0].route("captures/{id}"), Capture, None, POLL_S
                )
            raise self._nothing_given()
        capture = await self._join([node for node in started if node.summary])
        if capture.verdict:
            conclusion = Conclusion(self.job_id, capture.verdict.cause)
            heard = (node.route("shares/conclusion") for node in started if node.summary)
            told = (self._link.fetch(route, conclusion) for route in heard)
            await asyncio.gather(*told, return_exceptions=True)  # It only labels idle time.
        return capture

    def _held_back(self, share: Share) -> str | None:
        keys = self._alarm.keys if self._alarm else ()
        if keys and all(key in share.alerted for key in keys):
            return f"this alert has its capture, {share.alerted[keys[0]]}"
        return share.held

    async def _order(self, node: _Node, step: int | None) -> int | None:
        """Returns the status of a refusal."""
        options = replace(self._options, start_step=self._options.start_step or step)
        order = Order(self.job_id, options, self._alarm, len(self._nodes))
        try:
            node.capture_id = await self._link.ask(node.route("shares/order"), str, order, POLL_S)
        except Failure as failure:
            node.note = str(failure)
            return failure.status
        return None

    async def _collect(self, node: _Node) -> None:
        deadline, silences = time.monotonic() + MAX_WAIT_S, 0
        while time.monotonic() < deadline:
            try:
                node.summary = await self._link.fetch(
                    node.route("shares/{id}/summary"), None, POLL_S
                )
            except Failure as failure:
                silences += 1
                if failure.status not in (None, 429) or silences >= ATTEMPTS:
                    node.note = str(failure)
                    return
            if node.summary:
                return
            await asyncio.sleep(0.1 + silences)
        node.note = f"did not finish in {duration(MAX_WAIT_S)}"

    async def _join(self, heard: list[_Node]) -> Capture:
        """On the lowest rank's node, or if that one cannot, on the next."""
        if not heard:
            raise self._nothing_given()
        nodes = tuple(node.record() for node in self._nodes)
        summaries = {node.url: node.summary for node in heard}
        body = msgspec.msgpack.encode(Joining(self._alarm, nodes, summaries))
        for node in heard[:ATTEMPTS]:
            try:
                joined = await self._link.ask(
                    node.route("shares/{id}/join"), Capture, body, JOINING_S
                )
            except Failure as failure:
                node.note = str(failure)
                continue
            if joined.state == "done":
                return joined
            node.note = joined.reason
        failures = describe([node.record() for node in heard[:ATTEMPTS]])
        raise Refusal(502, f"Each node has its capture, but none could join them: {failures}.")

    def _nothing_found(self, findings: Findings) -> Refusal:
        job, asked = printable(self.job_id), findings.asked
        if findings.failed:
            silent = describe([CapturedNode(one.url, note=one.failure) for one in findings.failed])
            status = 502 if len(findings.failed) == asked else 404
            return Refusal(status, f"Job {job} was not found. Not heard from: {silent}.")
        return Refusal(
            404,
            f"Job {job} has no registered process on the {counted(asked, 'node')} asked. "
            "`underrun status` shows a node's jobs, and `underrun run --` registers one.",
        )

    def _nothing_given(self) -> Refusal:
        nodes = describe([node.record() for node in self._nodes])
        return Refusal(502, f"No node captured job {printable(self.job_id)}: {nodes}.")
