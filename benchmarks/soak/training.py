"""The real torch job, and the check that watching it changed nothing."""

import os
import re
import subprocess
import time

from common import PROGRAMS, show
from harness import JOB_PYTHON
from support import wait_until

TRAINER = (JOB_PYTHON, PROGRAMS / "trainer.py")
START_TIMEOUT_S = 600
"""A loaded machine imports torch slowly, and Inductor compiles C++ before the first step."""


def wait_for_job(daemon, program, pid):
    """The id of the process's job, once it steps."""

    def stepping():
        assert program.process.poll() is None, program.output[-3000:]
        for job in daemon.status()["jobs"]:
            if any(p["pid"] == pid and p["steps"] > 2 for p in job["processes"]):
                return job["job"]["id"]
        time.sleep(0.5)
        return None

    return wait_until(stepping, f"process {pid} to step", START_TIMEOUT_S)


def digests(output):
    assert "Traceback" not in output, output[output.index("Traceback") :][:3000]
    return {(int(step), digest) for step, digest in re.findall(r"weights (\d+) (\w{64})", output)}


def check_weights(hazard, found):
    steps = max(step for step, _ in found)
    reference = subprocess.check_output(
        [*TRAINER, hazard, str(steps)],
        env={**os.environ, "OMP_NUM_THREADS": "1", "UNDERRUN_DISABLE": "1"},
        text=True,
    )
    changed = found - digests(reference)
    assert not changed, f"the weights differ from an unwatched run's at step {min(changed)[0]}"
    show(f"weights equal to an unwatched {hazard} run", f"at every tenth of {steps} steps")
