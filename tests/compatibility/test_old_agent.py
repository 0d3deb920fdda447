"""A job outlives an upgrade of the daemon, so the agent of release 5e6df42 must still be served."""

import signal
import tarfile
from pathlib import Path

import pytest
from harness import Daemon
from support import wait_until

AGENT = Path(__file__).parents[1] / "fixtures" / "release-5e6df42" / "agent.tar.gz"
pytestmark = pytest.mark.slow


def publish_old_agent(directory):
    """Lays its files out as that release's daemon did beside its socket."""
    (directory / "_underrun" / "agent").mkdir(parents=True)
    (directory / "_underrun" / "__init__.py").touch()
    with tarfile.open(AGENT) as archive:
        for name in archive.getnames():
            if name == "agent/bootstrap/sitecustomize.py":
                (directory / "sitecustomize.py").write_bytes(archive.extractfile(name).read())
            elif name.endswith(".py") and "bootstrap" not in name:
                (directory / "_underrun" / name).write_bytes(archive.extractfile(name).read())


def test_a_job_with_the_old_agent_is_captured_by_hand_and_by_a_trigger(tmp_path):
    publish_old_agent(tmp_path)
    with Daemon(triggers={"slowdown": {"for": "2s", "factor": 4}}) as daemon:
        job = daemon.train(
            "train.py", env={"PYTHONPATH": tmp_path, "UNDERRUN_SOCKET": daemon.socket}
        )
        wait_until(lambda: daemon.trigger("slowdown")["state"] == "ok", "a baseline")
        job.process.send_signal(signal.SIGUSR1)
        (unasked,) = wait_until(lambda: daemon.captures("done"), "a capture")
        wait_until(lambda: not daemon.status()["jobs"][0]["capturing"], "the capture to end")
        asked = daemon.capture(steps=2, stacks=True, shapes=True, memory=True, flops=True)

        assert (unasked["trigger"], asked["state"]) == ("slowdown", "done")
        assert [capture["processes"][0]["steps"] for capture in (unasked, asked)] == [5, 2]
        verdict = unasked["verdict"]
        assert (verdict["cause"], verdict["fixes"][0]["id"]) == ("input", "more_workers")
        assert verdict["location"].endswith(" in __getitem__")
        # Every later agent names its columns, so this one is the old one.
        assert "step_columns" not in daemon.evidence(unasked, "recording")
        assert daemon.metric("underrun_process_phase_seconds_total", phase="data")[0] > 0
        assert daemon.processes()[0]["problems"] == []
        assert daemon.metric("underrun_refusals_total") == [0]
        assert job.finish() == 7, job.output
    assert "Traceback" not in daemon.log, daemon.log
