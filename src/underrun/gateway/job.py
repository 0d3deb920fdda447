"""Captures every rank of a job over the same steps, and has the nodes' summaries joined."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from underrun.gateway.link import Failure, Link
from underrun.records.captures import Capture, CapturedNode
from underrun.records.cluster import (
    POLL_S,
    Alarm,
    Conclusion,
    Joining,
    Order,
    Share,
    Survey,
    describe,
)
from underrun.records.messages import CaptureOptions
from underrun.text import counted, duration, printable
from underrun.web.server import Refusal

MAX_WAIT_S = 3600.0
"""For a node's capture. Its daemon gives up far sooner, unless steps take many minutes."""
JOINING_S = 420.0
ATTEMPTS = 3
MAX_SPREAD_S, MAX_SPREAD_STEPS = 30.0, 3
"""Nodes further apart than both count their steps differently, and would wait in vain."""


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
        self._slowest_s = 0.0

    async def start(self, urls: Sequence[str]) -> str:
        """Returns once every node has its order, with the id of the first one's capture."""
        began = time.monotonic()
        surveyed = await asyncio.gather(*map(self._survey, urls))
        self._nodes = sorted(
            (node for node in surveyed if node.share or node.note),
            key=lambda node: (not node.share, min(node.ranks, default=math.inf), node.url),
        )
        shares = [node.share for node in self._nodes if node.share]
        if not shares:
            raise self._nothing_found(len(urls))
        if held := next((share for share in shares if share.held), None):
            raise Refusal(409, printable(f"On {held.node}, {held.held}."))
        # The two rounds of orders are still to come.
        late_s = time.monotonic() - began + 2 * self._slowest_s
        options = replace(
            self._options, start_step=self._options.start_step or agree(shares, late_s)
        )
        order = Order(self.job_id, options, self._alarm, len(self._nodes))
        first, *rest = self._nodes[: len(shares)]
        # The first node goes alone, so that of two gateways with one alert only one goes on.
        if await self._order(first, order) == 409:
            raise Refusal(409, printable(f"On {shares[0].node}, {first.note}."))
        await asyncio.gather(*(self._order(node, order) for node in rest))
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

    async def _survey(self, url: str) -> _Node:
        node, asked_at = _Node(url), time.monotonic()
        survey = Survey(self.job_id, self._options, self._alarm)
        try:
            shares = await self._link.ask(node.route("shares/survey"), list[Share], survey)
        except Failure as failure:
            node.note = str(failure)
        else:
            if shares:
                node.share = shares[0]
                self._slowest_s = max(self._slowest_s, time.monotonic() - asked_at)
        return node

    async def _order(self, node: _Node, order: Order) -> int | None:
        """Returns the status of a refusal."""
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

    def _nothing_found(self, asked: int) -> Refusal:
        job = printable(self.job_id)
        if self._nodes:
            silent = describe([node.record() for node in self._nodes])
            status = 502 if len(self._nodes) == asked else 404
            return Refusal(status, f"Job {job} was not found. Not heard from: {silent}.")
        return Refusal(
            404,
            f"Job {job} has no registered process on the {counted(asked, 'node')} asked. "
            "`underrun status` shows a node's jobs, and `underrun run --` registers one.",
        )

    def _nothing_given(self) -> Refusal:
        nodes = describe([node.record() for node in self._nodes])
        return Refusal(502, f"No node captured job {printable(self.job_id)}: {nodes}.")


def agree(shares: Sequence[Share], late_s: float) -> int | None:
    """A step that every rank can begin with, if its order arrives `late_s` after the survey."""
    paced = [
        (share.start_step, share.step_s) for share in shares if share.start_step and share.step_s
    ]
    if not paced:
        return None
    steps, step_s = [step for step, _ in paced], min(step_s for _, step_s in paced)
    if max(steps) - min(steps) > max(MAX_SPREAD_S / step_s, MAX_SPREAD_STEPS):
        return None
    return max(steps) + math.ceil(late_s / step_s)
