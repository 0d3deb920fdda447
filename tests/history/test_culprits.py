"""A real agent follows the time into workers, samplers and other threads."""

import sys

import pytest
from harness import PROGRAMS, Daemon
from support import wait_until

pytestmark = pytest.mark.slow

PROGRAM = PROGRAMS / "culprits.py"


def verdict_after(daemon, job, seconds=5):
    """Once the job has stepped for long enough to have been sampled."""
    wait_until(lambda: stepped_s(daemon, job) > seconds, "enough steps")
    verdict = daemon.capture(job.pid)["verdict"]
    assert not any(process["problems"] for process in daemon.processes())
    assert "Traceback" not in job.output
    return verdict


def stepped_s(daemon, job):
    assert job.process.poll() is None, job.output
    return sum(daemon.metric("underrun_process_step_duration_seconds_sum"))


def fix_ids(verdict):
    return [fix["id"] for fix in verdict["fixes"]]


def marks(verdict):
    number = int(verdict["location"].removeprefix(f"{PROGRAM}:").split()[0])
    return PROGRAM.read_text().splitlines()[number - 1].partition("# ")[2].split()


@pytest.mark.parametrize(
    "name", ["forked", "spawned", "restarted", "beside_validation", "brief_transform", "collated"]
)
def test_a_wait_for_workers_is_at_their_line(daemon, name):
    verdict = verdict_after(daemon, daemon.train(PROGRAM.name, name))
    assert verdict["cause"] == "input"
    assert verdict["variant"] != "handover"
    assert name in marks(verdict), verdict


def test_a_brief_transform_does_not_pass_for_the_op_after_it(daemon):
    verdict = verdict_after(daemon, daemon.train(PROGRAM.name, "no_workers"))
    assert "no_workers" in marks(verdict), verdict


@pytest.mark.parametrize("name", ["slow_start", "stateful"])
def test_workers_that_are_slow_to_start_are_at_the_line_that_starts_them(daemon, name):
    if name == "stateful":
        pytest.importorskip("torchdata")
    verdict = verdict_after(daemon, daemon.train(PROGRAM.name, name, steps=12))
    assert (verdict["cause"], verdict["variant"]) == ("input", "restart")
    assert fix_ids(verdict)[0] == "persistent_workers"
    assert name in marks(verdict), verdict


def test_a_slow_sampler_is_not_blamed_on_the_workers(daemon):
    verdict = verdict_after(daemon, daemon.train(PROGRAM.name, "sampler"))
    assert (verdict["variant"], fix_ids(verdict)) == ("sampler", ["cheaper_sampler"])
    assert marks(verdict) == ["sampler"]


def test_workers_with_little_to_do_cost_their_handover(daemon):
    verdict = verdict_after(daemon, daemon.train(PROGRAM.name, "handover"))
    assert (verdict["variant"], fix_ids(verdict)[0]) == ("handover", "fewer_workers")


def test_a_thread_that_holds_the_gil_is_named(daemon):
    verdict = verdict_after(daemon, daemon.train(PROGRAM.name, "gil"))
    assert (verdict["cause"], verdict["variant"]) == ("host", "gil"), verdict
    assert (verdict["measurements"]["thread"], marks(verdict)) == ("telemetry", ["gil"])
    assert fix_ids(verdict)[0] == "move_to_process"


def test_a_thread_that_works_without_the_gil_is_not(daemon):
    verdict = verdict_after(daemon, daemon.train(PROGRAM.name, "without_gil"))
    assert (verdict["cause"], marks(verdict)) == ("host", ["without_gil"])


def test_pages_that_a_worker_copies_are_growth_at_the_line_that_reads_them():
    with Daemon(triggers={"memory_growth": {"for": "12s"}}) as daemon:
        daemon.train(PROGRAM.name, "copied")
        verdict = wait_until(lambda: daemon.captures("done"), "a capture")[0]["verdict"]
    assert (verdict["cause"], verdict["variant"]) == ("memory_growth", "workers")
    assert (verdict["measurements"]["rows_name"], marks(verdict)) == ("names", ["copied"])
    assert fix_ids(verdict) == ["share_rows"]


def test_a_notebooks_line_is_in_its_cell(daemon):
    pytest.importorskip("ipykernel")
    cells = [
        "import time, torch\nweight = torch.ones(1, requires_grad=True)",
        "sgd = torch.optim.SGD([weight])\nwhile True:\n    time.sleep(0.1)\n    sgd.step()",
    ]
    kernel = (
        "from ipykernel.inprocess.manager import InProcessKernelManager as Manager\n"
        "manager = Manager()\nmanager.start_kernel()\nclient = manager.client()\n"
        f"client.start_channels()\nfor cell in {cells}: client.execute(cell)"
    )
    job = daemon.run(sys.executable, "-c", kernel, env={"IPYTHONDIR": daemon.directory / "ipython"})
    assert verdict_after(daemon, job, 3)["location"] == "Cell In[2]:3 in <module>"
