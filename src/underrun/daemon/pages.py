"""The pages for a browser: the list of captures, and each one's report."""

import asyncio
import html
import sys
import time
from urllib.parse import urlencode

import msgspec
from aiohttp import web

from underrun.daemon.api import listed_captures, named_capture
from underrun.daemon.children import run_child
from underrun.daemon.control import Control
from underrun.errors import UnderrunError
from underrun.records.captures import ANALYSIS_FILE, Capture
from underrun.text import printable
from underrun.web.server import Refusal

RENDER_TIMEOUT_S = 120.0
MAX_WAITING = 16
_COLUMNS = ("Capture", "Time (UTC)", "Job", "Trigger", "Verdict", "Summary")
_LIST = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; margin: 2rem; }}
:root {{ color-scheme: light dark; }}
table {{ border-collapse: collapse; }}
th, td {{ padding: .4rem .8rem; text-align: left; vertical-align: top; white-space: nowrap; }}
td {{ border-top: 1px solid #8884; }}
td:last-child {{ white-space: normal; }}
</style>
<h1>{title}</h1>
{content}
"""


class Pages:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._rendering = asyncio.Lock()
        self._waiting = 0

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._to_list),
            web.get("/captures", self._to_list),
            web.get("/captures/", self._list),
            web.get("/captures/{id}", self._report),
        ]

    async def _to_list(self, request: web.Request) -> web.Response:
        query = f"?{urlencode(request.query)}" if request.query else ""
        return web.Response(status=302, headers={"Location": f"captures/{query}"})

    async def _list(self, request: web.Request) -> web.Response:
        job_id = request.query.get("job_id")
        content = "<p>None on this node. <code>underrun status</code> says what triggers await.</p>"
        if captures := await listed_captures(self._control, request):
            header = "".join(f"<th>{column}</th>" for column in _COLUMNS)
            content = f"<table><tr>{header}</tr>\n{''.join(map(_row, captures))}</table>"
        title = _text(f"Captures of job {job_id}" if job_id else "Captures")
        return web.Response(
            text=_LIST.format(title=title, content=content), content_type="text/html"
        )

    async def _report(self, request: web.Request) -> web.Response:
        capture = await named_capture(self._control, request)
        if self._waiting >= MAX_WAITING:
            raise Refusal(429, "Too many reports are being drawn. Try again in a moment.")
        command = [sys.executable, "-m", "underrun.daemon.render"]
        if capture.state == "done":
            command.append(str((await self._control.file(capture.id, ANALYSIS_FILE)).absolute()))
        self._waiting += 1
        try:
            async with self._rendering:
                record = msgspec.json.encode(capture)
                page = await run_child(*command, stdin=record, timeout_s=RENDER_TIMEOUT_S)
        except UnderrunError as error:
            message = f"The report cannot be drawn: {error}. See `underrun show {capture.id}`."
            raise UnderrunError(message) from error
        finally:
            self._waiting -= 1
        return web.Response(body=page, content_type="text/html", charset="utf-8")


def _row(capture: Capture) -> str:
    verdict, job_id = capture.verdict, capture.job.id
    outcome = (verdict.cause, verdict.summary) if verdict else (capture.state, capture.reason)
    cells = (
        f'<a href="./{_text(capture.id)}">{_text(capture.id)}</a>',
        time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(capture.created_at)),
        f'<a href="?{urlencode({"job_id": job_id})}">{_text(job_id)}</a>',
        capture.trigger + (f", {len(capture.nodes)} nodes" if capture.nodes else ""),
        outcome[0],
        _text(outcome[1].partition(". ")[0]),
    )
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>\n"


def _text(text: str) -> str:
    return html.escape(printable(text))
