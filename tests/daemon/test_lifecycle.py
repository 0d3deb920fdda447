import os
import signal
import socket
import subprocess

import psutil
import pytest
import yaml
from harness import UNDERRUN, Daemon, underrun
from support import require_program, wait_until


def test_it_serves_valid_metrics_and_stops_cleanly(daemon):
    daemon.train("train.py")
    wait_until(lambda: daemon.metric("underrun_process_cpu_seconds_total"))
    promtool = [require_program("promtool"), "check", "metrics"]
    checked = subprocess.run(promtool, input=daemon.scrape(), capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr
    assert daemon.metric("underrun_source_up", source="host") == [1]
    assert daemon.metric("underrun_process_step_duration_seconds_count")[0] >= 2
    children = psutil.Process(daemon.program.pid).children()
    daemon.stop()
    assert not daemon.socket.exists()
    assert not [child for child in children if child.is_running()]


def test_sighup_reloads_and_keeps_the_old_settings_if_the_new_are_bad(daemon):
    daemon.train("train.py")
    daemon.settings["triggers"]["slowdown"] = {"for": "1h"}
    daemon.config.write_text(yaml.safe_dump(daemon.settings))
    daemon.program.process.send_signal(signal.SIGHUP)
    wait_until(lambda: daemon.trigger("slowdown")["state"] == "waiting")
    daemon.config.write_text("trigers: {}")
    daemon.program.process.send_signal(signal.SIGHUP)
    (notice,) = wait_until(lambda: daemon.status()["notices"])
    assert "trigers" in notice
    assert daemon.trigger("slowdown")["state"] == "waiting"


def test_bad_settings_exit_with_2_and_a_suggestion(tmp_path):
    (tmp_path / "bad.yaml").write_text("sampling: {intervall: 1s}")
    result = underrun("serve", "--check", "--config", tmp_path / "bad.yaml")
    assert (result.returncode, "mean sampling.interval?" in result.stderr) == (2, True)


@pytest.mark.parametrize("shared", ["socket", "listen", "data_dir"])
def test_a_second_daemon_says_what_is_taken_and_harms_nothing(daemon, shared):
    with Daemon() as other:
        other.stop()
        taken = daemon.status()[shared]
        other.config.write_text(yaml.safe_dump({**other.settings, shared: taken}))
        result = underrun("serve", "--config", other.config)
    assert (result.returncode, taken in result.stderr) == (1, True)
    assert daemon.status()


def test_it_tells_systemd_that_it_is_ready_and_alive(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0underrun-test-{os.getpid()}")
        systemd.settimeout(60)
        env = {"NOTIFY_SOCKET": f"@underrun-test-{os.getpid()}", "WATCHDOG_USEC": "300000"}
        with Daemon(env):
            assert {systemd.recv(100) for _ in range(3)} == {b"READY=1", b"WATCHDOG=1"}


def test_a_kill_in_a_capture_loses_only_that_one(daemon):
    job = daemon.train("train.py")
    finished = daemon.capture()
    daemon.run(*UNDERRUN, "capture", "--socket", daemon.socket, "--all", "--duration", "5s")
    wait_until(lambda: daemon.captures("recording"))
    daemon.program.kill()
    daemon.start()
    assert [capture["state"] for capture in daemon.captures()] == ["failed", "done"]
    assert daemon.evidence(finished, "trace")["traceEvents"]
    daemon.wait_for_steps(job, 3)
    assert daemon.capture()["state"] == "done"
    assert job.finish() == 7


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small disk")
def test_a_full_disk_fails_the_capture_and_nothing_else(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path], check=True)
    try:
        with Daemon(data_dir=str(tmp_path / "data")) as daemon:
            job = daemon.train("train.py")
            finished = daemon.capture()
            subprocess.run(["sh", "-c", "cat /dev/zero >filler 2>&1"], cwd=tmp_path)
            failed = daemon.capture()
            assert (failed["state"], "full" in failed["reason"]) == ("failed", True)
            assert daemon.captures("done") == [finished]
            assert daemon.metric("underrun_registered_processes") == [1]
            assert daemon.cli("doctor").returncode == 1
            (tmp_path / "filler").unlink()
            assert daemon.capture()["state"] == "done"
            assert job.finish() == 7
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_retention_keeps_the_newest_capture():
    with Daemon(retention={"max_size": "1KiB"}) as daemon:
        daemon.train("train.py")
        *_, newest = (daemon.capture() for _ in range(2))
        assert daemon.captures() == [newest]
