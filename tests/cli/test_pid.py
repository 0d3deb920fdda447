"""A running process that has no agent is judged from outside, by py-spy and NVML."""

import asyncio
import contextlib
import gzip
import json
import os
import signal
import sys

import psutil
import pytest
from calls import call, token_files
from daemon.test_access import OTHER_UID, ask_as
from harness import JOB_PYTHON, PROGRAMS, UNDERRUN, Daemon, Program, underrun
from nvml_double import NvmlDouble
from support import wait_until

from underrun.errors import UnderrunError
from underrun.monitor import pyspy
from underrun.records.messages import CaptureOptions, TakeCapture, Target

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="py-spy needs CAP_SYS_PTRACE")
UNWATCHED = PROGRAMS / "unwatched.py"
SLEEPS = "import time; print('ready', flush=True); time.sleep(600)"


def line_of(comment):
    lines = UNWATCHED.read_text().splitlines()
    return f"{UNWATCHED}:{next(n for n, line in enumerate(lines, 1) if comment in line)} "


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as programs:

        def start(*command, ready="training", **options):
            log = tmp_path / f"{len(list(tmp_path.glob('*.log')))}.log"
            job = programs.enter_context(Program(command, log, {"OMP_NUM_THREADS": 1}, **options))
            job.wait_for(ready)
            return job

        yield start


def profile(pid, folder, seconds=4, env=None):
    arguments = ("--pid", pid, "--for", f"{seconds}s", "--output", folder)
    result = underrun("profile", *arguments, env={**os.environ, **(env or {})})
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "capture.json").read_text())


def blames(capture, cause, comment):
    verdict = capture["verdict"]
    return verdict["cause"] == cause and verdict.get("location", "").startswith(line_of(comment))


def test_a_running_process_gets_its_verdict_and_runs_on(start, tmp_path):
    job, nvml = start(JOB_PYTHON, UNWATCHED, "slow_report"), NvmlDouble(tmp_path / "nvml")
    nvml.set(1, utilization=10, processes=[job.pid])
    capture = profile(job.pid, folder := tmp_path / "out", env={**nvml.env, "PATH": "/nowhere"})
    assert blames(capture, "host", "slow report") and capture["verdict"]["fixes"]
    assert capture["processes"][0]["gpus"] == [nvml.uuid(1)]
    context = json.loads(gzip.decompress((folder / "surroundings.json.gz").read_bytes()))
    assert context["gpu_history"][nvml.uuid(1)][-1]["utilization_ratio"] == 0.1
    assert line_of("slow report") in (folder / "report.html").read_text()
    assert json.loads(underrun("analyze", folder, "--json").stdout)["verdict"] == capture["verdict"]
    assert job.finish() == 0 and "weights" in job.output


def test_training_on_another_thread_is_found(start, tmp_path):
    job = start(JOB_PYTHON, UNWATCHED, "in_a_thread")
    assert blames(profile(job.pid, tmp_path / "out"), "host", "slow report")


def test_a_slow_dataset_gets_its_line_in_the_worker(start, tmp_path):
    job = start(JOB_PYTHON, UNWATCHED, "slow_workers")
    assert blames(profile(job.pid, tmp_path / "out"), "input", "slow sample")


def test_a_launcher_stands_for_the_processes_that_it_started(start, tmp_path):
    job = start(JOB_PYTHON, UNWATCHED, "sweep", "600", "00")
    wait_until(lambda: job.output.count("training") == 2)
    first = profile(job.pid, tmp_path / "out")
    [other] = (json.loads(path.read_text()) for path in tmp_path.glob("out/*/capture.json"))
    children = {child.pid for child in psutil.Process(job.pid).children()}
    assert {*first["pids"], *other["pids"]} == children


@pytest.mark.parametrize("ending", ["interrupt", "exit"])
def test_a_sampling_that_is_cut_short_keeps_its_verdict(start, tmp_path, ending):
    job = start(JOB_PYTHON, UNWATCHED, "slow_report")
    arguments = ("profile", "--pid", job.pid, "--for", "10m", "--output", tmp_path / "out")
    sampler = start("env", "--default-signal=INT", *UNDERRUN, *arguments, ready="Sampling")
    runs = set()

    def is_in_its_second_stretch():
        with contextlib.suppress(psutil.Error):
            runs.update(
                c for c in psutil.Process(sampler.pid).children() if "record" in c.cmdline()
            )
        return len(runs) > 1

    wait_until(is_in_its_second_stretch)
    os.killpg(sampler.pid, signal.SIGINT) if ending == "interrupt" else job.kill()
    assert sampler.wait() == 0, sampler.output
    assert blames(json.loads((tmp_path / "out/capture.json").read_text()), "host", "slow report")


def test_what_cannot_be_sampled_is_explained_and_leaves_no_folder(start, tmp_path):
    other = start("sh", "-c", "echo ready; exec sleep 600", ready="ready")

    def complaint(*arguments):
        result = underrun("profile", *arguments, "--output", tmp_path / "out")
        assert result.returncode and not (tmp_path / "out").exists()
        return result.stderr

    assert "finds no Python" in complaint("--pid", other.pid)
    assert "either a JOB" in complaint("--pid", other.pid, "true") and "a JOB" in complaint()
    other.kill()
    assert "no such process" in complaint("--pid", other.pid)


def test_a_missing_py_spy_is_explained(monkeypatch):
    monkeypatch.setattr(pyspy.shutil, "which", lambda *_, **__: None)
    with pytest.raises(UnderrunError, match="pip install py-spy"):
        pyspy.find()


def test_a_refused_ptrace_is_explained(start, tmp_path):
    job = start(sys.executable, "-c", SLEEPS, ready="ready")
    command = ("setpriv", "--bounding-set=-sys_ptrace", *UNDERRUN, "profile", "--pid", job.pid)
    sampler = start(*command, ready="CAP_SYS_PTRACE", cwd=tmp_path)
    assert sampler.wait() == 1 and "sudo" in sampler.output


def test_the_daemon_samples_a_process_with_no_agent_and_stores_the_capture(start, tmp_path):
    job, nvml = start(JOB_PYTHON, UNWATCHED, "slow_report"), NvmlDouble(tmp_path / "nvml")
    with Daemon(nvml.env, auth=token_files(tmp_path)) as daemon:
        capture = daemon.json("capture", "--pid", job.pid, "--duration", "4s")
        assert blames(capture, "host", "slow report") and daemon.json("list") == [capture]

        def over_http():
            return call(f"{daemon.url}/api/v1/captures", {"pid": job.pid, "duration_s": 1})

        assert over_http().status == 404  # A token reaches only what is on a GPU.
        nvml.set(0, utilization=10, processes=[job.pid])
        answer = wait_until(lambda: (answer := over_http()).status != 404 and answer)
        assert (answer.status, answer.json[0]["pids"]) == (200, [job.pid])
    assert "Traceback" not in daemon.log


def test_through_the_daemon_users_sample_only_their_own(start, daemon):
    """A process that was root's may hold root's secrets, unless it says that it does not."""
    drop = f"import ctypes, os; os.setuid({OTHER_UID}); "
    own = start(
        sys.executable, "-c", f"{drop}ctypes.CDLL(None).prctl(4, 1); {SLEEPS}", ready="ready"
    )
    guarded = start(sys.executable, "-c", drop + SLEEPS, ready="ready")
    roots = start(sys.executable, "-c", SLEEPS, ready="ready")

    def ask(uid, job):
        return ask_as(uid, daemon, TakeCapture(Target(job.pid), CaptureOptions(duration_s=1)))

    (capture,) = ask(OTHER_UID, own)
    assert (capture["state"], capture["job"]["owner"]) == ("done", f"uid:{OTHER_UID}")
    assert "not a registered process of yours" in ask(OTHER_UID + 1, own)
    assert "not a registered process of yours" in ask(OTHER_UID, guarded)
    refusal = ask(OTHER_UID, roots)
    roots.kill()
    assert ask(OTHER_UID, roots) == refusal and len(daemon.captures()) == 1


def test_capture_needs_no_daemon(start, tmp_path):
    job = start(JOB_PYTHON, UNWATCHED, "slow_report")
    command = ("capture", "--pid", job.pid, "--duration", "4s", "--json")
    script = (
        "from underrun.cli import capture, main; capture.may_be_listening = lambda _: 0; main()"
    )
    asker = start(sys.executable, "-c", script, *command, ready="The report is", cwd=tmp_path)
    assert asker.wait() == 0
    assert blames(json.loads(asker.output[asker.output.index("\n{") :]), "host", "slow report")
    assert len(list(tmp_path.glob("underrun-*/report.html"))) == 1


def test_py_spy_is_never_let_pause_a_process(tmp_path):
    (program := tmp_path / "py-spy").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    program.chmod(0o755)
    for reading in (pyspy.dump(str(program), 7), pyspy.sample(str(program), 7, 1, True)):
        with pytest.raises(UnderrunError, match="cannot be read"):
            asyncio.run(reading)
    assert (tmp_path / "calls").read_text().count("--nonblocking") == 2
