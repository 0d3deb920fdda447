"""Memory climbs toward a crash: how fast, and whether it climbs in evaluation passes."""

import numpy as np

from underrun.analysis.evidence import stacks
from underrun.analysis.evidence.history import RecordingView, busiest_line
from underrun.analysis.phrases import sentences
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding, Site
from underrun.records.recording import Growth
from underrun.text import duration, size

# The agent reads the allocator, and reports it, once a second each.
_GPU_LAG_S = 2.0


def find(history: RecordingView) -> Finding | None:
    growth = history.context.growth
    if growth is None or growth.pid != history.process.pid:
        return None
    in_evaluation = _follows_evaluation(history, growth)
    with_workers = history.has_workers and growth.memory != "gpu"
    return found(
        "evaluation" if in_evaluation else "with_workers" if with_workers else None,
        _evaluation_line(history) if in_evaluation else None,
        on_gpu=growth.memory == "gpu",
        bytes_per_second=growth.bytes_per_second,
        used_bytes=growth.used_bytes,
        seconds_left=growth.seconds_left,
    )


def _follows_evaluation(history: RecordingView, growth: Growth) -> bool:
    """Whether memory is nearly level between the readings that no evaluation came between."""
    on_gpu = growth.memory == "gpu"
    if on_gpu:
        readings = [(p.at - history.epoch_s, p.gpu_allocated_bytes or 0.0) for p in history.points]
    else:
        readings = history.readings(lambda usage: usage.private_bytes)
    readings = [(at_s, used) for at_s, used in readings if used]
    evaluated = history.column("evaluation") > 0
    if len(readings) < 2 or not evaluated.any():
        return False
    at_s, used_bytes = np.array(readings, float).T
    begun = np.searchsorted(np.sort(history.began_s[evaluated]), at_s[1:])
    ended = np.searchsorted(history.ended_s[evaluated] + _GPU_LAG_S * on_gpu, at_s[:-1])
    quiet = begun <= ended
    if not quiet.any():  # Passes come so often that they cannot be ruled out.
        return True
    # The mean of the middle half, as a job's start and its capture each add memory once.
    rates = np.sort((np.diff(used_bytes) / np.maximum(np.diff(at_s), 1e-3))[quiet])
    middle = rates[len(rates) // 4 : len(rates) - len(rates) // 4]
    return not quiet.all() and bool(middle.mean() < growth.bytes_per_second / 2)


def _evaluation_line(history: RecordingView) -> Site | None:
    """Where the pass calls the model, as that is where the graph is built."""
    samples = [sample for sample in history.samples if sample.phase == "evaluation"]
    calls = [
        sample._replace(line=stacks.users_line(outer))
        for sample in samples
        if (outer := stacks.outside_the_model(sample.stack)) is not sample.stack
    ]
    # A short pass may escape every sample. Waits for its loader are not counted as input.
    loops = (history.stack(one.stack) for one in history.recording.loaders if not one.wait_s)
    return busiest_line(calls) or busiest_line(samples) or stacks.users_line(next(loops, ()))


def describe(finding: Finding) -> str:
    m = finding.measurements
    left = f", and runs out in {duration(m['seconds_left'])}" if "seconds_left" in m else ""
    return sentences(
        f"{'GPU' if m['on_gpu'] else 'Host'} memory grows by {size(m['bytes_per_second'] * 60)} a "
        f"minute. It stands at {size(m['used_bytes'])}{left}.",
        finding.variant == "evaluation"
        and "It grows in evaluation passes, which suggests a retained graph.",
    )


def next_step(finding: Finding) -> str | None:
    on_gpu = finding.measurements["on_gpu"]
    return "`underrun capture --memory` shows what allocates it." if on_gpu else None


RULE = Rule(describe, next_step, find=find)
