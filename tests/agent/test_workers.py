"""DataLoader workers notice nothing of being sampled."""

import subprocess

import pytest
from harness import JOB_PYTHON, PROGRAMS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("start", ["fork", "spawn", "none"])
def test_a_job_gives_the_same_output_and_weights(daemon, start):
    program = (JOB_PYTHON, "-W", "ignore", PROGRAMS / "watchful_workers.py", start)
    job = daemon.run(*program)
    assert job.wait() == 0, job.output
    assert job.output == subprocess.check_output(program, stderr=subprocess.STDOUT, text=True)
