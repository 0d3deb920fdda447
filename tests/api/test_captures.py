"""Asking for captures, and reading them."""

import gzip
import json
from urllib.parse import quote

import pytest
from calls import READ, call
from playwright.sync_api import sync_playwright
from support import require_program


@pytest.fixture(scope="module")
def capture(node):
    answer = call(f"{node.api}/captures", {"job_id": node.job_id, "steps": 2})
    assert answer.status == 200, answer.body
    return answer.json[0]


def test_a_capture_is_taken_listed_and_downloaded(node, capture):
    assert (capture["state"], capture["trigger"]) == ("done", "manual")
    assert call(f"{node.api}/captures/{capture['id']}", token=READ).json == capture
    assert capture in call(f"{node.api}/captures?job_id={node.job_id}").json
    assert call(f"{node.api}/captures?job_id=team%2Fother").json == []
    name = capture["processes"][0]["files"]["trace"]
    trace = call(f"{node.api}/captures/{capture['id']}/files/{name}", token=READ)
    assert "Content-Encoding" not in trace.headers
    assert trace.headers["Content-Length"] == str(len(trace.body))
    for wanted, status, part in (("5-9", 206, trace.body[5:10]), ("-3", 206, trace.body[-3:])):
        url = f"{node.api}/captures/{capture['id']}/files/{name}"
        resumed = call(url, headers={"Range": f"bytes={wanted}"})
        assert (resumed.status, resumed.body) == (status, part)
    assert call(url, headers={"Range": "bytes=999999999-"}).status == 416
    names = {
        event.get("name", "") for event in json.loads(gzip.decompress(trace.body))["traceEvents"]
    }
    assert sum(name.startswith("ProfilerStep#") for name in names) == 2


def test_a_gpu_is_named_by_a_number(node):
    assert call(f"{node.api}/captures", {"gpu": 1, "steps": 1}).json[0]["pids"] == [node.job.pid]


@pytest.mark.parametrize("name", ["capture.json", "../../index.sqlite", "/etc/passwd"])
def test_only_a_captures_own_files_are_served(node, capture, name):
    assert call(f"{node.api}/captures/{capture['id']}/files/{quote(name, safe='')}").status == 404


@pytest.mark.parametrize(
    ("body", "status", "complaint"),
    [
        ({}, 400, "one of job_id, gpu and pid"),
        ({"job": "x"}, 400, "unknown field `job`"),
        ({"gpu": 1, "steps": 0}, 400, "steps"),
        (b"[" * 100_000, 400, "not the JSON"),
        (b'{"job_id": "\xff"}', 400, "not the JSON"),
        ({"gpu": 0}, 404, "no registered process on GPU 0"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_explained(node, body, status, complaint):
    answer = call(f"{node.api}/captures", body)
    assert answer.status == status and complaint in answer.json["error"]


def test_a_bad_limit_or_id_is_explained(node):
    assert call(f"{node.api}/captures?limit=-1").status == 400
    assert call(f"{node.daemon.url}/captures/nothing").status == 404


def test_a_browser_finds_the_report_and_cannot_be_made_to_capture(node, capture):
    chromium, before = require_program("chromium"), len(node.daemon.captures())
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(http_credentials={"username": "me", "password": READ})
        complaints = []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(str(complaint)))
        page.goto(f"{node.daemon.url}/captures?job_id={quote('</title><img src=x>')}")
        assert page.inner_text("h1") == "Captures of job </title><img src=x>"
        page.goto(node.daemon.url)
        page.get_by_role("link", name=capture["id"]).click()
        assert capture["verdict"]["cause"] in page.inner_text("#verdict").lower()
        assert complaints == []
        page.goto("about:blank")
        page.set_content(
            f'<form method=post enctype=text/plain action="{node.api}/captures">'
            """<input name='{"gpu":"1' value='"}'><button>Go</button></form>"""
        )
        with page.expect_response(lambda _: True) as answer:
            page.click("button")
        assert answer.value.status in (401, 403)
    assert len(node.daemon.captures()) == before
