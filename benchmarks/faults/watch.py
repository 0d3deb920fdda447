"""Waits for a job, under either tool."""

import time

from pace import times
from priority import pass_on_niceness

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
TIMEOUT_S = 180


class JobFailed(Exception):
    pass


def wait(job, finished):
    """Returns what the job's own clock said, once `finished()` is true."""
    started_at = time.time()
    while not finished():
        if time.time() > started_at + TIMEOUT_S:
            raise JobFailed(f"It had not ended after {TIMEOUT_S} s")
        pass_on_niceness()
        time.sleep(0.5)
    if not (steps := times(job.output, "step")):
        raise JobFailed("It made no step")
    return {"started_at": started_at, "onset_at": onset_at(job), "steps": steps}


def onset_at(job):
    return min(times(job.output, "fault"), default=None)
