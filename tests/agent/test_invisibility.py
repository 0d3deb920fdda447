"""A lawful job sees nothing of the agent, idle or capturing with every flag."""

import contextlib
import re
import subprocess

import pytest
from harness import JOB_PYTHON, PROGRAMS
from support import wait_until

from underrun.errors import UnderrunError

OLD_PYTHON = subprocess.call([JOB_PYTHON, "-c", "import sys; sys.exit(sys.hexversion < 0x30B0000)"])
EVERY_FLAG = {"stacks": not OLD_PYTHON, "shapes": True, "memory": True, "flops": True}
needs_stacks = pytest.mark.skipif(bool(OLD_PYTHON), reason="--stacks needs Python 3.11")


def capture(daemon, **options):
    """The process's part of a capture. A job that has closed the agent's socket is waited for."""

    def attempt():
        with contextlib.suppress(UnderrunError):
            taken = daemon.capture(**options)
            return taken["state"] == "done" and taken["processes"][0]

    return wait_until(attempt, "a capture", timeout_s=30)


def assert_undisturbed(job, status):
    assert status == 0, job.output
    assert re.fullmatch(r"(done|steps \d+ weights \w+)\n", job.output), job.output


@pytest.mark.parametrize(
    ("scenario", "note"),
    [
        ("closes_descriptors", None),
        ("watches_its_interpreter", None),
        ("has_finalizers", None),
        ("frees_each_trial", ".*"),
        ("mocks_the_standard_library", None),
        ("reads_its_tracebacks", ".*"),
        ("has_its_own_iterator", None),
        ("steps_in_a_function", None),
        ("steps_in_an_operator", None),
        ("has_unusual_state", None),
        ("swaps_tensors", "no shapes, as the job swaps tensors.*"),
        ("scripts_while_traced", None),
        ("profiles_its_python", "(no Python calls, as the job profiles them itself)?"),
        pytest.param("times_out_under_a_lock", ".* handles a timer's signal.*", marks=needs_stacks),
        ("raises_a_frozen_error", None),
        ("reads_signatures", None),
        ("steps_in_a_compiled_function", None),
    ],
)
def test_a_job_is_traced_and_notices_nothing(daemon, scenario, note):
    job = daemon.train("lawful.py", scenario)
    try:
        taken = [capture(daemon, steps=3, **EVERY_FLAG) for _ in range(3)]
        problems = [process["problems"] for process in daemon.processes()]
    finally:
        assert_undisturbed(job, job.finish())
    assert any(each["steps"] for each in taken), taken
    assert re.fullmatch(note or "", taken[-1]["note"] or ""), taken
    assert not any(problems)


@pytest.mark.parametrize(
    "scenario", ["steps_in_a_range_of_the_profiler", "opens_a_range_of_the_profiler_by_hand"]
)
def test_no_trace_begins_inside_a_range_of_the_jobs_that_could_not_close_in_it(daemon, scenario):
    job = daemon.train("lawful.py", scenario)
    note = capture(daemon, steps=3)["note"]
    assert note == "no trace, as the job's steps end inside a range that stays open"
    assert_undisturbed(job, job.finish())


@pytest.mark.parametrize(
    "scenario", ["forks_in_torchscript", "first_forks_in_torchscript_while_traced"]
)
def test_no_trace_ends_while_a_task_of_torchs_thread_pool_runs(daemon, scenario):
    job = daemon.train("lawful.py", scenario)
    try:
        notes = [capture(daemon, steps=3, **EVERY_FLAG)["note"] for _ in range(3)]
    finally:
        assert_undisturbed(job, job.finish())
    assert notes[-1].startswith("no trace, as the job runs tasks on torch's thread pool")


@needs_stacks
def test_training_may_move_to_another_thread_during_a_trace(daemon):
    job = daemon.train("lawful.py", "moves_to_a_pool")
    assert "moved to another thread" in capture(daemon, steps=50, stacks=True)["note"]
    status = job.finish()
    assert status == 0 and "Traceback" not in job.output, job.output


def test_a_job_may_exit_while_a_daemon_thread_is_traced(daemon):
    job = daemon.train("lawful.py", "exits_beside_a_traced_thread")
    daemon.capture()
    assert job.wait() == 0, job.output


def test_an_interrupt_is_not_lost_in_the_stop_before_a_fork(daemon):
    job = daemon.train("lawful.py", "is_interrupted_as_it_forks")
    assert "interrupted" in capture(daemon, steps=50)["note"]
    assert_undisturbed(job, job.finish())


@pytest.mark.parametrize("ending", ["whole", "evaluation", "fork", "profiler"])
def test_an_interrupt_at_any_line_of_a_capture_reaches_the_job_and_leaves_nothing(daemon, ending):
    job = daemon.run(JOB_PYTHON, PROGRAMS / "interrupted.py", ending)
    assert job.process.wait(timeout=280) == 0, job.output
    assert int(job.output) > 100  # Lines, and nothing else was printed.


@needs_stacks
def test_stacks_hold_the_jobs_calls_around_its_ops_and_none_of_the_agents(daemon):
    daemon.train("train.py")
    events = daemon.evidence(daemon.capture(steps=2, stacks=True), "trace")["traceEvents"]
    calls = [event for event in events if event.get("cat") == "python_function"]
    names = {call["name"] for call in calls}
    assert {"<built-in function sleep>", "nn.Module: Linear_1"} <= names
    assert not [name for name in names if "underrun" in name]
    learning = [call for call in calls if re.fullmatch(r"loop\.py\(\d+\): learn", call["name"])]
    products = [event["ts"] for event in events if event["name"] == "aten::addmm"]
    assert len(products) == 4
    for at in products:
        assert sum(0 < at - call["ts"] < call["dur"] for call in learning) == 1


def test_dynamo_makes_the_same_graphs_of_every_kind_of_optimizer(daemon):
    program = (JOB_PYTHON, PROGRAMS / "compiled_optimizers.py")
    job = daemon.run(*program)
    alone = subprocess.run(program, capture_output=True, text=True, check=True)
    assert job.wait() == 0, job.output
    graphs, steps = (re.findall(rf"^{word} .*", job.output, re.M) for word in ("graphs", "steps"))
    assert graphs == re.findall(r"^graphs .*", alone.stdout, re.M) and len(graphs) == 5
    assert steps[:2] == ["steps 3", "steps 6"]  # torch's own optimizers are still counted.


@pytest.mark.parametrize("scenario", ["exports", "compiles", "recurses", "pickles"])
def test_counting_a_models_calls_changes_nothing_that_is_made_of_it(daemon, scenario):
    program = (JOB_PYTHON, PROGRAMS / "exports.py", scenario)
    job, counted = daemon.run(*program, env={"MALLOC_MMAP_THRESHOLD_": None}), []

    def capture_until_it_ends():
        with contextlib.suppress(UnderrunError):
            counted.extend(process["steps"] for process in daemon.processes())
            daemon.capture(steps=50, **EVERY_FLAG)
        return job.process.poll() is not None

    wait_until(capture_until_it_ends, "its end", timeout_s=200)
    alone = subprocess.run(program, capture_output=True, text=True, check=True)
    assert (job.wait(), job.output) == (0, alone.stdout)
    assert max(counted) > 0
