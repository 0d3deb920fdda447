"""The monitor inside a program that is not the daemon."""

import json
import sys
import tempfile
from pathlib import Path

import pytest
from harness import Program


@pytest.fixture(scope="module")
def seen():
    # pytest's own directories are too deep for a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        command = [sys.executable, Path(__file__).with_name("embedded.py"), directory]
        with Program(command, Path(directory, "log")) as program:
            assert program.wait() == 0, program.output
            return json.loads(program.output.splitlines()[-1])


def test_it_captures_a_job_without_http_or_systemd(seen):
    assert seen["capture"]["state"] == "done" and seen["capture"]["verdict"]["cause"]
    assert "underrun.monitor.core" in seen["modules"]
    unwanted = {"aiohttp", "prometheus_client", "underrun.systemd", "underrun.web"}
    assert unwanted.isdisjoint(seen["modules"])


def test_a_job_s_run_ends_after_its_capture_and_names_it(seen):
    capture, during, after = seen["capture"], seen["during"], seen["after"]
    assert (during["ended_at"], during["started_at"]) == (None, after["started_at"])
    assert after["started_at"] < capture["created_at"] < after["ended_at"]
    assert (after["job"], after["captures"]) == (capture["job"], [capture["id"]])
