"""`underrun profile` judges a whole run with no daemon, and leaves the job as it would be alone."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest
from harness import JOB_PYTHON, PROGRAMS, UNDERRUN, Program, underrun
from support import wait_until

RUNS = PROGRAMS / "runs.py"
SLOW_LINE = f"{RUNS}:13 in report"
ENV = {**os.environ, "OMP_NUM_THREADS": "1"}
COUNTS_SIGNALS = """
import signal, sys, time
got = []
signal.signal(signal.SIGINT, lambda *_: got.append(1))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(got))
"""


def profile(directory, *command, flags=(), **options):
    arguments = ("profile", "--output", directory / "out", *flags, "--", *command)
    return underrun(*arguments, env=ENV, timeout=200, **options)


def interruptible(directory, scenario):
    """Started in a shell's background, pytest would hand down an ignored SIGINT."""
    command = (*UNDERRUN, "profile", "--output", directory / "out", JOB_PYTHON, RUNS, scenario)
    return Program(("env", "--default-signal=INT", *command), directory / "log", ENV)


def record(directory):
    return json.loads((directory / "out" / "capture.json").read_text())


def blamed(directory):
    verdict = record(directory)["verdict"]
    return verdict["cause"], verdict["location"]


def test_a_run_ends_with_its_verdict_and_a_folder_that_can_be_judged_again(tmp_path):
    result = profile(tmp_path, JOB_PYTHON, RUNS, "slow_logging")
    alone = subprocess.run([JOB_PYTHON, RUNS, "slow_logging"], env=ENV, capture_output=True)
    assert (result.returncode, result.stdout) == (0, alone.stdout.decode())
    assert blamed(tmp_path) == ("host", SLOW_LINE) and SLOW_LINE in result.stderr
    assert record(tmp_path)["processes"][0]["steps"] > 0
    assert SLOW_LINE in (tmp_path / "out" / "report.html").read_text()
    again = json.loads(underrun("analyze", tmp_path / "out", "--json").stdout)
    assert again["verdict"] == record(tmp_path)["verdict"]
    assert underrun("compare", tmp_path / "out", tmp_path / "out").returncode == 0


def test_a_fault_that_begins_after_the_last_trace_is_named(tmp_path):
    assert profile(tmp_path, JOB_PYTHON, RUNS, "turns_slow_at_the_end").returncode == 0
    assert blamed(tmp_path) == ("host", SLOW_LINE)


def test_a_job_that_ends_before_any_trace_still_gets_a_verdict(tmp_path):
    assert profile(tmp_path, JOB_PYTHON, RUNS, "three_steps").returncode == 0
    assert record(tmp_path)["state"] == "done"


@pytest.mark.parametrize(("ending", "status"), [("raises", 1), ("is_killed", -signal.SIGKILL)])
def test_a_job_that_crashes_keeps_its_status_and_gets_its_verdict(tmp_path, ending, status):
    assert profile(tmp_path, JOB_PYTHON, RUNS, ending).returncode == status
    assert blamed(tmp_path) == ("host", SLOW_LINE)


def test_an_interrupt_reaches_the_job_and_the_verdict_still_comes(tmp_path):
    with interruptible(tmp_path, "runs_on") as program:
        program.wait_for("begun to train")
        [job] = [c for c in psutil.Process(program.pid).children() if "runs_on" in c.cmdline()]
        program.process.send_signal(signal.SIGINT)
        wait_until(lambda: not job.is_running())
        while program.process.poll() is None:  # An impatient user, while the report is made.
            program.process.send_signal(signal.SIGTERM)
            time.sleep(0.05)
        assert program.wait() == -signal.SIGINT
    assert "KeyboardInterrupt" in program.output and record(tmp_path)["state"] == "done"


def test_ctrl_c_at_a_terminal_reaches_the_job_once(tmp_path):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *UNDERRUN, "profile", JOB_PYTHON, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, cwd=tmp_path) as process:
        assert process.stdout.readline() == b"ready\n"
        os.write(ours, b"\x03")
        assert process.wait(timeout=60) == 11
    os.close(ours), os.close(theirs)


def test_for_ends_a_shell_script_and_its_children(tmp_path):
    result = profile(tmp_path, "sh", "-c", "sleep 600 & echo $!; wait", flags=("--for", "1s"))
    assert result.returncode == 0
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int(result.stdout)).status() == psutil.STATUS_ZOMBIE


def test_a_job_that_is_interrupted_in_a_hang_gets_that_verdict(tmp_path):
    with interruptible(tmp_path, "hangs") as program:
        wait_until(lambda: "underrun: hang: " in program.output, "the hang", timeout_s=200)
        program.process.send_signal(signal.SIGINT)
        assert program.wait() == -signal.SIGINT
    assert blamed(tmp_path) == ("hang", SLOW_LINE)


def test_ranks_are_judged_together(tmp_path):
    torchrun = (JOB_PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")
    result = profile(tmp_path, *torchrun, RUNS, "one_slow_rank")
    assert result.returncode == 0, result.stderr
    assert (*blamed(tmp_path), record(tmp_path)["verdict"]["rank"]) == ("straggler", SLOW_LINE, 1)


def test_processes_that_are_not_ranks_get_a_verdict_each(tmp_path):
    script = f"{JOB_PYTHON} {RUNS} three_steps; {JOB_PYTHON} {RUNS} slow_logging"
    assert profile(tmp_path, "sh", "-c", script).returncode == 0
    [other] = (tmp_path / "out").glob("*/capture.json")
    assert blamed(tmp_path) == ("host", SLOW_LINE)
    assert json.loads(other.read_text())["pids"] != record(tmp_path)["pids"]


def test_a_job_that_never_trains_keeps_its_streams_and_leaves_no_folder(tmp_path):
    code = "import sys; print(sys.stdin.read().upper()); sys.exit(3)"
    result = underrun("profile", sys.executable, "-c", code, input="text", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (3, "TEXT\n")
    assert "no process took a training step" in result.stderr and not list(tmp_path.iterdir())


def test_a_stderr_that_fails_changes_neither_the_status_nor_the_folder(tmp_path):
    command = [*UNDERRUN, "profile", "--output", tmp_path / "out", JOB_PYTHON, RUNS, "three_steps"]
    with open("/dev/full", "w") as full:
        assert subprocess.call(command, stderr=full, env={**ENV, "PYTHONUNBUFFERED": ""}) == 0
    assert record(tmp_path)["state"] == "done"


def test_the_job_may_make_the_folder_itself_and_keeps_its_files(tmp_path):
    script = f"mkdir out && echo mine > out/report.html && {JOB_PYTHON} {RUNS} three_steps"
    assert profile(tmp_path, "sh", "-c", script, cwd=tmp_path).returncode == 0
    assert (tmp_path / "out" / "report.html").read_text() == "mine\n"
    assert len(list((tmp_path / "out").glob("*/report.html"))) == 1


def test_a_folder_that_holds_files_is_refused_before_the_job_starts(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "weights").touch()
    result = profile(tmp_path, "touch", tmp_path / "ran")
    assert (result.returncode, "is not empty" in result.stderr) == (2, True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("verb", ["profile", "run"])
def test_a_script_without_its_interpreter_is_told_so(tmp_path, verb):
    result = underrun(verb, "train.py", cwd=tmp_path)
    assert (result.returncode, "python train.py" in result.stderr) == (127, True)
    assert not list(tmp_path.iterdir())


def test_for_gives_a_verdict_on_a_job_that_has_made_no_step(tmp_path):
    command = (JOB_PYTHON, PROGRAMS / "unwatched.py", "prepares_for_ever")
    result = profile(tmp_path, *command, flags=("--for", "25s"))
    cause, location = blamed(tmp_path)
    assert (result.returncode, cause, "prepares_for_ever" in location) == (0, "host", True)
    assert "has begun" not in result.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="py-spy needs CAP_SYS_PTRACE")
def test_for_gives_a_verdict_on_a_job_that_has_not_reached_torch(tmp_path):
    (script := tmp_path / "prepare.py").write_text("while True:\n    sum(range(10**6))\n")
    assert profile(tmp_path, sys.executable, script, flags=("--for", "2s")).returncode == 0
    assert blamed(tmp_path) == ("host", f"{script}:2 in <module>")
