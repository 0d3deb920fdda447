"""What `status` says that a process is doing."""

import contextlib

import fake_agent
import pytest
from harness import Daemon
from support import wait_until


@pytest.fixture(scope="module")
def daemon():
    with Daemon(triggers={"hang": {"for": "60s"}, "observe_only": True}) as running:
        yield running


@pytest.mark.parametrize(
    ("progress", "shown"),
    [({}, "training"), ({"work": "inference"}, "inference"), ({"stalled_s": 90}, "hung")],
)
def test_the_state_says_what_the_process_does(daemon, progress, shown):
    progress = {"steps": 10, "step_seconds": 1, "stalled_s": 0, **progress}
    with contextlib.closing(fake_agent.connect(daemon.socket)) as connection:

        def is_shown():
            connection.send({"type": "report", "progress": progress})
            return f" {shown} " in daemon.cli("status").stdout

        wait_until(is_shown, shown)
        assert daemon.processes()[0]["state"] == "training"  # Older clients know no other word.
