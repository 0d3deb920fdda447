"""Retention removes only what the operator meant, and says so."""

import shutil
import signal
import time
from pathlib import Path

import msgspec
import pytest
import yaml
from harness import Daemon, underrun
from support import wait_until

STORE = Path(__file__).parents[1] / "fixtures" / "store-1"


@pytest.fixture
def data(tmp_path):
    """A store with two captures that are 45 minutes old."""
    root = shutil.copytree(STORE, tmp_path / "data", ignore=shutil.ignore_patterns("state"))
    for path in root.glob("captures/*/capture.json"):
        record = msgspec.json.decode(path.read_bytes()) | {"created_at": time.time() - 45 * 60}
        path.write_bytes(msgspec.json.encode(record))
    return root


def reload_with_age(daemon, max_age):
    daemon.config.write_text(yaml.safe_dump({**daemon.settings, "retention": {"max_age": max_age}}))
    daemon.program.process.send_signal(signal.SIGHUP)


def test_check_and_a_reload_refuse_an_ambiguous_age(data):
    with Daemon(data_dir=str(data)) as daemon:
        reload_with_age(daemon, 30)
        checked = underrun("serve", "--check", "--config", daemon.config)
        assert (checked.returncode, "30d" in checked.stderr) == (2, True)
        (notice,) = wait_until(lambda: daemon.status()["notices"])
        assert "not reloaded" in notice and "30d" in notice
        assert len(daemon.captures()) == 2


def test_a_daemon_that_starts_with_an_ambiguous_age_warns_and_removes_nothing(data):
    with Daemon(data_dir=str(data), retention={"max_age": "30m"}) as daemon:
        wait_until(lambda: daemon.metric("underrun_store_bytes"), "a pruning")
        ids = [capture["id"] for capture in daemon.captures()]
        assert len(ids) == 2
        (notice,) = daemon.status()["notices"]
        assert "nothing is removed by age" in notice
        assert f"WARNING {notice}" in daemon.program.output

        reload_with_age(daemon, "30min")
        wait_until(lambda: daemon.captures() == [], "the captures to expire")
        assert daemon.status()["notices"] == []
        for capture_id in ids:
            assert f"Retention removed capture {capture_id} of uid:0" in daemon.program.output
        assert daemon.program.output.count("retention.max_age, 30 min") == 2
