"""Memory climbs toward a crash: how fast, and whether it climbs in evaluation passes."""

import numpy as np

from underrun.analysis.evidence import stacks, workers
from underrun.analysis.evidence.history import RecordingView, busiest_line
from underrun.analysis.phrases import quoted, sentences
from underrun.analysis.rules.base import Rule, found, with_measurements
from underrun.records.findings import Finding, Site
from underrun.records.recording import Growth
from underrun.text import duration, size

# The agent reads the allocator, and reports it, once a second each.
_GPU_LAG_S = 2.0
_COPIED_SHARE = 0.5


def find(history: RecordingView) -> Finding | None:
    growth = history.context.growth
    if growth is None or growth.pid != history.process.pid:
        return None
    with_workers = history.has_workers and growth.memory != "gpu"
    if with_workers and (copies := _workers_copies(history)):
        finding = copies
    elif _follows_evaluation(history, growth):
        finding = found("evaluation", _evaluation_line(history))
    else:
        finding = found("with_workers" if with_workers else None)
    return with_measurements(
        finding,
        on_gpu=growth.memory == "gpu",
        bytes_per_second=growth.bytes_per_second,
        # Each worker's RSS held those pages before it copied them.
        used_bytes=max(growth.used_bytes - finding.measurements.get("copied_bytes", 0), 0),
        seconds_left=growth.seconds_left,
    )


def _workers_copies(history: RecordingView) -> Finding | None:
    """If most of the growth is pages that forked workers copy, as they read Python objects."""
    usages = (point.usage for point in history.points if point.usage)
    known = [(u.worker_copied_bytes, u.private_bytes) for u in usages]
    readings = np.array([pair for pair in known if None not in pair], float).reshape(-1, 2)
    # By the later half, as the start of a job adds memory once.
    later = readings[len(readings) // 2 :]
    if len(later) < 2:
        return None
    copied, grown = later[-1] - later[0]
    if copied <= max(_COPIED_SHARE * grown, 0):
        return None
    loaders = [loader for loader in history.recording.loaders if loader.workers]
    loader = max(loaders, key=lambda one: (one.rows.count if one.rows else 0, one.batches))
    reader = history.stack(loader.rows.stack) if loader.rows else ()
    return found(
        "workers",
        stacks.users_line(reader, installed_too=False)
        or workers.busiest_line(history, loader)
        or stacks.users_line(history.stack(loader.stack)),
        copied_bytes=int(later[-1, 0]),
        dataset=loader.dataset,
        rows_name=loader.rows and loader.rows.name,
        rows=loader.rows and loader.rows.count,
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
        finding.variant == "workers"
        and f"The forked workers of {quoted(m['dataset'])} have copied {size(m['copied_bytes'])} "
        "of the job's memory: reading a Python object writes its reference count.",
        "rows" in m and f"Its {quoted(m['rows_name'])} holds {m['rows']:,} of them.",
    )


def next_step(finding: Finding) -> str | None:
    on_gpu = finding.measurements["on_gpu"]
    return "`underrun capture --memory` shows what allocates it." if on_gpu else None


RULE = Rule(describe, next_step, find=find)
