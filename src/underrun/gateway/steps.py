"""Chooses the step with which the nodes of a job begin to record."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from underrun.records.cluster import NodeJob

MAX_SPREAD_S, MAX_SPREAD_STEPS = 30.0, 3
"""A node that is further behind than both counts its steps differently, and would wait in vain."""
MIN_STEP_S = 1e-6
MAX_STEP = 2**52


def agree(jobs: Sequence[NodeJob], late_s: float) -> list[int | None]:
    """For each node, its start step if its request arrives `late_s` after the survey.

    It is the earliest step that suits the most nodes. Each is judged by its own figures alone, so
    no node can make another wait long. One that the step does not suit gets `None`.
    """
    ranges = [_suitable_steps(job, late_s) for job in jobs]
    firsts = sorted(steps[0] for steps in ranges if steps)
    lasts = sorted(steps[-1] for steps in ranges if steps)
    best = max(firsts, key=lambda s: bisect_right(firsts, s) - bisect_left(lasts, s), default=0)
    return [best if best in steps else None for steps in ranges]


def _suitable_steps(job: NodeJob, late_s: float) -> range:
    start, step_s = job.start_step or 0, job.step_s or 0
    if not (0 < start < MAX_STEP and step_s >= MIN_STEP_S):
        return range(0)
    first = start + math.ceil(late_s / step_s)
    return range(first, first + max(int(MAX_SPREAD_S / step_s), MAX_SPREAD_STEPS) + 1)
