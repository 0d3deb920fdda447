"""The three ways in, and what they must leave alone."""

import json
import os
import signal
import subprocess
import sys

import pytest
from harness import JOB_PYTHON, PROGRAMS, UNDERRUN, Program, underrun
from support import free_port, wait_until

TRAIN = PROGRAMS / "train.py"


def test_run_enrols_an_unmodified_job_and_passes_on_its_signals_and_status(daemon):
    command = (*UNDERRUN, "run", "--socket", daemon.socket, "--", JOB_PYTHON, TRAIN)
    with Program(command, daemon.directory / "job.log") as job:
        daemon.wait_for_steps(job, 3)
        assert daemon.status()["jobs"][0]["job"]["kind"] == "launcher"
        assert job.finish() == 7
    wait_until(lambda: not daemon.processes(), "the process to vanish")
    assert daemon.metric("underrun_process_steps_total") == []


@pytest.mark.parametrize(
    ("command", "status"),
    [(["sh", "-c", "kill -PIPE $$"], -signal.SIGPIPE), (["no-such-program"], 127)],
)
def test_run_ends_as_the_command_does(tmp_path, command, status):
    assert underrun("run", "--socket", tmp_path / "s", "--", *command).returncode == status


def test_the_variables_of_env_enrol_from_a_shell(daemon):
    script = f'eval "$("$@" env --socket {daemon.socket})"; exec {JOB_PYTHON} {TRAIN}'
    with Program(("sh", "-c", script, "sh", *UNDERRUN), daemon.directory / "job.log") as job:
        daemon.wait_for_steps(job, 3)


@pytest.mark.parametrize("bootstrapped_too", [False, True])
def test_register_works_after_the_optimizer_is_built(daemon, bootstrapped_too):
    script = (
        "import loop, torch, underrun\n"
        "optimizer = torch.optim.SGD(loop.model.parameters(), lr=0.1)\n"
        "torch.save = lambda: 'mine'\n"
        "underrun.register(); underrun.register()\n"
        "assert torch.save() == 'mine'\n"
        "for step in loop.steps(30):\n"
        "    loop.learn(loop.model, optimizer, torch.ones(16))\n"
        "list(loop.steps())\n"
    )
    env = {
        "UNDERRUN_SOCKET": str(daemon.socket),
        **({} if bootstrapped_too else {"PYTHONPATH": ""}),
    }
    job = daemon.run(sys.executable, "-c", script, env=env, cwd=PROGRAMS)
    daemon.wait_for_steps(job, 30)
    assert [process["steps"] for process in daemon.processes()] == [30]


def test_a_job_that_starts_first_finds_the_daemon_and_outlives_its_restarts(daemon):
    daemon.stop()
    for path in sorted(daemon.socket.parent.rglob("*.py")):
        path.unlink()
    job = daemon.run(JOB_PYTHON, TRAIN)
    daemon.start()
    daemon.wait_for_steps(job, 3)
    daemon.program.kill()
    daemon.start()
    daemon.wait_for_steps(job, 3)
    assert daemon.capture()["state"] == "done"
    assert job.finish() == 7, job.output


def test_a_stopped_daemon_holds_up_no_job(daemon):
    job = daemon.train("train.py")
    daemon.program.process.send_signal(signal.SIGSTOP)
    try:
        assert job.finish() == 7
    finally:
        daemon.program.process.send_signal(signal.SIGCONT)


def test_a_process_group_registers_as_starting_and_its_launcher_does_not(daemon):
    torchrun = (JOB_PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2")
    rendezvous = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    daemon.run(*torchrun, *rendezvous, PROGRAMS / "ddp.py", "never-steps")
    wait_until(lambda: len([p for p in daemon.processes() if p["world_size"]]) == 2, "both ranks")
    assert {(p["rank"], p["state"]) for p in daemon.processes()} == {
        (0, "starting"),
        (1, "starting"),
    }
    assert len(daemon.status()["jobs"]) == 1
    assert [list(p["files"]) for p in daemon.capture()["processes"]] == [["recording"]] * 2


def python(daemon, code, **variables):
    env = {**os.environ, **daemon.json("env"), **variables}
    result = subprocess.run([JOB_PYTHON, "-c", code], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_a_process_without_torch_loads_next_to_nothing_and_sees_nothing_of_ours(daemon):
    code = "import sys, json; print(json.dumps([list(sys.modules), sys.path]))"
    modules, path = json.loads(python(daemon, code))
    plain_modules, plain_path = json.loads(python(daemon, code, PYTHONPATH=""))
    ours = {"sitecustomize", "_underrun", "_underrun.agent"}
    ours |= {"_underrun.agent.imports", "_underrun.agent.failures"}
    assert set(modules) - set(plain_modules) <= ours | {"__future__"}
    assert path == plain_path


def test_an_existing_sitecustomize_still_runs(daemon, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'ran'")
    paths = f"{daemon.json('env')['PYTHONPATH']}:{tmp_path}"
    code = "import sys; print(sys.modules['sitecustomize'].MINE, '_underrun' in sys.modules)"
    assert python(daemon, code, PYTHONPATH=paths) == "ran True\n"


def test_importing_torch_starts_no_thread_and_leaves_dynamo_unloaded(daemon):
    code = (
        "import sys, threading, warnings; warnings.simplefilter('ignore'); import torch, pickle\n"
        "from _underrun.agent.failures import problems\n"
        "pickle.dumps(torch.save)\n"
        "print(len(sys._current_frames()), 'torch._dynamo' in sys.modules, problems)"
    )
    assert python(daemon, code) == "1 False []\n"


def test_the_agent_imports_nothing_that_a_file_beside_the_job_could_stand_in_for(daemon):
    code = "import sys, torch, json; print(json.dumps(list(sys.modules)))"
    added = set(json.loads(python(daemon, code))) - set(
        json.loads(python(daemon, code, PYTHONPATH=""))
    )
    assert {name for name in added if not name.startswith("_underrun")} <= {"sitecustomize"}


def test_underrun_disable_opts_out(daemon):
    code = "import sys; print('_underrun' in sys.modules)"
    assert python(daemon, code, UNDERRUN_DISABLE="1") == "False\n"


def test_a_process_without_torch_may_mark_its_own_steps(daemon):
    script = "import time, underrun\nwhile True: underrun.step(samples=2); time.sleep(0.01)"
    daemon.wait_for_steps(daemon.run(sys.executable, "-c", script), 3)
    assert "does not use torch" in daemon.capture()["processes"][0]["note"]
