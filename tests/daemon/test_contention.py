"""Real processes on one GPU of the NVML double: whom a verdict names, and to whom."""

import json
import os
import re
import signal
import time

import pytest
from harness import JOB_PYTHON, PROGRAMS, UNDERRUN, Daemon, Program
from nvml_double import GIB, NvmlDouble
from support import wait_until

from underrun import client, stored
from underrun.records import messages
from underrun.records.captures import CONTEXT_FILE
from underrun.records.recording import NodeContext

OTHER_UID = 54321


@pytest.fixture
def nvml(tmp_path):
    return NvmlDouble(tmp_path / "nvml", gpus=1)


@pytest.fixture
def neighbour(tmp_path):
    with Program(["sleep", "600"], tmp_path / "neighbour.log") as program:
        yield program


def pids(job):
    """Its own, and its helper's."""
    job.wait_for("ready")
    return map(int, re.search(r"pids (\d+) (\d+)", job.output).groups())


def share(nvml, percents):
    busy = min(sum(percents.values()), 100)
    nvml.set(0, utilization=busy, processes=list(percents), process_utilization=percents)


def capture_later(daemon, job, steps=70):
    daemon.wait_for_steps(job, daemon.processes()[0]["steps"] + steps)
    return daemon.capture(job.pid)


def neighbours(daemon, capture):
    data = b"".join(client.stream(daemon.socket, messages.GetFile(capture["id"], CONTEXT_FILE)))
    (path := daemon.directory / CONTEXT_FILE).write_bytes(data)
    return stored.decode(CONTEXT_FILE, path, NodeContext).neighbours


def test_a_neighbour_that_starts_to_work_is_named_unasked(nvml, neighbour):
    with Daemon(nvml.env, {"slowdown": {"for": "5s"}}, sampling={"interval": "250ms"}) as daemon:
        job = daemon.train("shares_its_gpu.py")
        share(nvml, {job.pid: 95, neighbour.pid: 0})
        assert capture_later(daemon, job)["verdict"]["cause"] != "contention"
        wait_until(lambda: daemon.trigger("slowdown")["state"] == "ok", "a baseline")
        share(nvml, {job.pid: 33, neighbour.pid: 66})
        job.process.send_signal(signal.SIGUSR1)
        capture = wait_until(lambda: daemon.captures("done")[:-1], "a capture")[0]
    verdict = capture["verdict"]
    assert (capture["trigger"], verdict["cause"]) == ("slowdown", "contention")
    (named,) = verdict["measurements"]["neighbours"]
    assert (named["pid"], named["name"]) == (neighbour.pid, "sleep")
    assert f"process {neighbour.pid}" in verdict["summary"]


def test_the_jobs_own_processes_and_other_slices_are_no_neighbours(nvml, neighbour):
    with Daemon(nvml.env, sampling={"interval": "100ms"}) as daemon:
        job = daemon.train("shares_its_gpu.py")
        share(nvml, dict.fromkeys(pids(job), 49))
        assert neighbours(daemon, capture_later(daemon, job, 40)) == ()
        for instance, count in ((1, 0), (0, 1)):
            nvml.set(0, mig_instances=2, processes=[job.pid, (neighbour.pid, GIB, instance)])
            wait_until(lambda: daemon.processes()[0]["gpus"] == [nvml.mig_uuid(0, 0)], "its slice")
            capture = capture_later(daemon, job, 40)
            found = [n for n in neighbours(daemon, capture) if n.pid == neighbour.pid]
            assert (len(found), capture["verdict"]["cause"] == "contention") == (count, False)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
def test_another_users_process_is_named_only_in_the_daemons_log(nvml, neighbour):
    with Daemon(nvml.env, sampling={"interval": "250ms"}) as daemon:
        imports = f"import os, sys; sys.path[0] = {str(PROGRAMS)!r}; import loop"
        warm_up = "loop.torch.optim.Adam(loop.model.parameters())"
        script = f"{imports}; {warm_up}; os.setuid({OTHER_UID}); loop.train(pace_s=0.05)"
        job = daemon.run(JOB_PYTHON, "-c", script)
        daemon.wait_for_steps(job, 3)
        assert daemon.status()["jobs"][0]["job"]["owner"] == f"uid:{OTHER_UID}"
        share(nvml, {job.pid: 45, neighbour.pid: 54})
        capture = capture_later(daemon, job, 100)
        (kept,) = neighbours(daemon, capture)
    assert (kept.pid, kept.name, kept.job_id, kept.user) == (None, None, None, None)
    assert capture["verdict"]["cause"] == "contention"
    assert not re.search(rf"process {neighbour.pid}|sleep|root", json.dumps(capture["verdict"]))
    assert f"process {neighbour.pid} of job root-" in daemon.log


def test_profile_names_the_neighbour_with_no_daemon(nvml, neighbour, tmp_path):
    command = (JOB_PYTHON, PROGRAMS / "shares_its_gpu.py")
    profile = (*UNDERRUN, "profile", "--output", tmp_path / "out", "--", *command)
    with Program(profile, tmp_path / "log", nvml.env) as run:
        pid, _ = pids(run)
        share(nvml, {pid: 45, neighbour.pid: 54})
        run.wait_for("begun to train")
        time.sleep(8)  # The length of the run.
        os.kill(pid, signal.SIGTERM)
        assert run.wait() == 0, run.output
    verdict = json.loads((tmp_path / "out" / "capture.json").read_text())["verdict"]
    assert verdict["cause"] == "contention", run.output
    assert [named["pid"] for named in verdict["measurements"]["neighbours"]] == [neighbour.pid]
