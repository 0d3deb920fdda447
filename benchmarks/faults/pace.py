"""Reads a job's own clock, which `jobs/clock.py` prints."""

import re


def times(output, event):
    return [float(at) for at in re.findall(rf"{event} at (\d+\.\d+)", output)]


def gain(scenario, found, fixed):
    """How many times as fast the fixed form ran, from the results of the two runs."""
    slow, fast = found["steps"], fixed["steps"]
    if scenario.slow_start:  # From the command's start, and for the same number of steps.
        last = min(len(slow), len(fast)) - 1
        if last < 0:
            return None
        return (slow[last] - found["started_at"]) / (fast[last] - fixed["started_at"])
    if onset_at := found["onset_at"]:
        slow = [onset_at, *(at for at in slow if at > onset_at)]
    return _step_s(slow) / _step_s(fast) if min(len(slow), len(fast)) > 1 else None


def _step_s(steps):
    return (steps[-1] - steps[0]) / (len(steps) - 1)
