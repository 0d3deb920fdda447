"""How much longer `underrun profile` makes a job of a minute."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import UNDERRUN

JOB = (sys.executable, Path(__file__).with_name("job.py"), "fixed_work")
JOB_S, TRIAL_STEPS, PAIRS = 60, 500, 3


def of_a_minute(scratch, _):
    steps = round(TRIAL_STEPS * JOB_S / run(scratch, (), TRIAL_STEPS)["training_s"])
    pairs = [
        (run(scratch, (), steps), run(scratch, (*UNDERRUN, "profile", "--"), steps))
        for _ in range(PAIRS)
    ]
    longer = sorted(ours["until_done_s"] / alone["until_done_s"] - 1 for alone, ours in pairs)
    at_end_s = statistics.median(ours["after_s"] - alone["after_s"] for alone, ours in pairs)
    median = statistics.median(longer)
    spread = f"{longer[0]:+.1%} to {longer[-1]:+.1%}"
    yield f"profile, from its start to the last step: {median:+.1%} ({spread})", median <= 0.03
    yield f"profile, after the last step: {at_end_s:+.1f} s", at_end_s <= 3


def run(scratch, prefix, steps):
    env, started = {**os.environ, "OMP_NUM_THREADS": "1"}, time.time()
    command = [*prefix, *JOB, str(steps)]
    result = subprocess.run(command, cwd=scratch, env=env, capture_output=True, check=True)
    began, done = map(float, result.stdout.split())
    return {
        "training_s": done - began,
        "until_done_s": done - started,
        "after_s": time.time() - done,
    }
