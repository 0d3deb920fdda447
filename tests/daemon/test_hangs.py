import os
import signal
import sys

import pytest
from harness import JOB_PYTHON, PROGRAMS, Daemon
from support import free_port, wait_until

HANG = {"hang": {"for": "3s"}}
WITH_PY_SPY = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}


def line_of(comment):
    lines = (PROGRAMS / "stalls.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if comment in line)


def test_the_odd_rank_of_a_hang_is_named_with_its_line():
    with Daemon(triggers=HANG) as daemon:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "3"}
        for rank in "012":
            daemon.run(
                JOB_PYTHON, PROGRAMS / "stalls.py", "wait_for_peers", env={**meeting, "RANK": rank}
            )
        (capture,) = wait_until(lambda: daemon.captures("done"), "a capture", 150)
    verdict = capture["verdict"]
    assert (capture["trigger"], verdict["cause"], verdict["rank"]) == ("hang", "hang", 1)
    assert verdict["location"].endswith(f"stalls.py:{line_of('odd one')} in wait_for_peers")
    assert len(capture["pids"]) == 3


@pytest.mark.skipif(os.geteuid() != 0, reason="py-spy needs CAP_SYS_PTRACE")
def test_py_spy_gives_the_line_that_holds_the_gil():
    with Daemon(WITH_PY_SPY, HANG) as daemon:
        daemon.train("stalls.py", "hold_the_gil").process.send_signal(signal.SIGUSR1)
        (capture,) = wait_until(lambda: daemon.captures("done"), "a capture")
    assert capture["verdict"]["variant"] == "holding the GIL"
    assert capture["verdict"]["location"].endswith(f":{line_of('Holds the GIL')} in hold_the_gil")


def test_without_py_spy_a_stopped_process_is_still_named():
    with Daemon({"PATH": "/nowhere"}, HANG) as daemon:
        job = daemon.train("train.py")
        job.process.send_signal(signal.SIGSTOP)
        capture = wait_until(lambda: daemon.captures("failed"), "a capture")[-1]
        assert capture["trigger"] == "hang"
        assert f"process {job.pid} is stopped" in capture["reason"]
        assert "install py-spy" in capture["reason"]
        job.process.send_signal(signal.SIGCONT)
        wait_until(lambda: daemon.trigger("hang")["state"] == "ok", "the hang to end")
        assert job.finish() == 7


@pytest.mark.parametrize("work", ["validate_at_length", "save_at_length"])
def test_long_work_that_makes_progress_is_no_hang(work):
    with Daemon(triggers=HANG) as daemon:
        job = daemon.train("stalls.py", work)
        job.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: daemon.processes()[0]["step_age_s"] > 4, "a long pause in the steps")
        job.wait_for("resumed")
        assert daemon.captures() == []
