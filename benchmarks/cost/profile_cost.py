"""How much longer `underrun profile` makes a job of a minute.

A machine's pace drifts by more than the target from one minute to the next. So the job runs with
and without `profile` at once, both on one core, and the later end tells how much was added.
"""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import UNDERRUN

JOB = (sys.executable, Path(__file__).with_name("job.py"), "fixed_work")
JOB_S, TRIAL_STEPS, PAIRS = 60, 500, 3


def of_a_minute(scratch, _):
    trial = run(scratch, (), TRIAL_STEPS)
    steps, pairs = round(TRIAL_STEPS * JOB_S / trial["training_s"]), []
    with ThreadPoolExecutor() as pool:
        for _ in range(PAIRS):
            prefixes = (), (*UNDERRUN, "profile", "--")
            pairs.append(list(pool.map(lambda prefix: run(scratch, prefix, steps), prefixes)))
    # The first to end has had half of the core.
    longer = sorted(2 * (ours["until_done_s"] / alone["until_done_s"] - 1) for alone, ours in pairs)
    at_end_s = statistics.median(ours["after_s"] for _, ours in pairs) - trial["after_s"]
    median = statistics.median(longer)
    spread = f"{longer[0]:+.1%} to {longer[-1]:+.1%}"
    yield f"profile, from its start to the last step: {median:+.1%} ({spread})", median <= 0.03
    yield f"profile, after the last step: {at_end_s:+.1f} s", at_end_s <= 3


def run(scratch, prefix, steps):
    env, started = {**os.environ, "OMP_NUM_THREADS": "1"}, time.time()
    command = [
        *prefix,
        "taskset",
        "--cpu-list",
        str(max(os.sched_getaffinity(0))),
        *JOB,
        str(steps),
    ]
    result = subprocess.run(command, cwd=scratch, env=env, capture_output=True, check=True)
    began, done = map(float, result.stdout.split())
    return {
        "training_s": done - began,
        "until_done_s": done - started,
        "after_s": time.time() - done,
    }
