"""Memory climbs toward a crash: how fast, and whether it climbs in evaluation passes."""

import numpy as np

from underrun.analysis.history import stacks
from underrun.analysis.history.past import Past, busiest_line
from underrun.analysis.wording import sentences
from underrun.records.captures import Verdict
from underrun.records.recording import Growth
from underrun.text import duration, size

# The agent reads the allocator, and reports it, once a second each.
_GPU_LAG_S = 2.0
_RETAINED_GRAPH = (
    "Run evaluation under `torch.no_grad()`, and keep `loss.item()` rather than the tensor, which "
    "holds its whole graph."
)
_KEPT_TENSORS = (
    "Look for a list, a cache or a running total that keeps tensors: `total += loss` retains each "
    "step's graph, and `total += loss.item()` does not. A loss that is kept from validation with "
    "gradients on retains its graph too."
)
_WORKERS = (
    "DataLoader workers also copy, bit by bit, the Python lists and dicts of a Dataset: keep "
    "those in arrays."
)


def find(past: Past) -> Verdict | None:
    growth = past.context.growth
    if growth is None or growth.pid != past.process.pid:
        return None
    on_gpu = growth.memory == "gpu"
    left = (
        "" if growth.seconds_left is None else f", and runs out in {duration(growth.seconds_left)}"
    )
    summary = (
        f"{'GPU' if on_gpu else 'Host'} memory grows by {size(growth.bytes_per_second * 60)} a "
        f"minute. It stands at {size(growth.used_bytes)}{left}."
    )
    snapshot = "`underrun capture --memory` shows what allocates it." if on_gpu else None
    if _follows_evaluation(past, growth):
        summary += " It grows in evaluation passes, which suggests a retained graph."
        advice = sentences(_RETAINED_GRAPH, snapshot)
        return Verdict("memory_growth", summary, advice, location=_evaluation_line(past))
    workers = not on_gpu and any(loader.workers for loader in past.recording.loaders)
    advice = sentences(_KEPT_TENSORS, snapshot, _WORKERS if workers else None)
    return Verdict("memory_growth", summary, advice)


def _follows_evaluation(past: Past, growth: Growth) -> bool:
    """Whether memory is nearly level between the readings that no evaluation came between."""
    on_gpu = growth.memory == "gpu"
    readings = [
        (point.at - past.epoch_s, used)
        for point in past.points
        if (
            used := point.gpu_allocated_bytes
            if on_gpu
            else point.usage and point.usage.private_bytes
        )
    ]
    evaluated = past.column("evaluation") > 0
    if len(readings) < 2 or not evaluated.any():
        return False
    at_s, used_bytes = np.array(readings, float).T
    begun = np.searchsorted(np.sort(past.began_s[evaluated]), at_s[1:])
    ended = np.searchsorted(past.ended_s[evaluated] + _GPU_LAG_S * on_gpu, at_s[:-1])
    quiet = begun <= ended
    if not quiet.any():  # Passes come so often that they cannot be ruled out.
        return True
    # The mean of the middle half, as a job's start and its capture each add memory once.
    rates = np.sort((np.diff(used_bytes) / np.maximum(np.diff(at_s), 1e-3))[quiet])
    middle = rates[len(rates) // 4 : len(rates) - len(rates) // 4]
    return not quiet.all() and bool(middle.mean() < growth.bytes_per_second / 2)


def _evaluation_line(past: Past) -> str | None:
    """Where the pass calls the model, as that is where the graph is built."""
    samples = [sample for sample in past.samples if sample.phase == "evaluation"]
    calls = [
        sample._replace(frame=stacks.users_frame(outer))
        for sample in samples
        if (outer := stacks.outside_the_model(sample.stack)) is not sample.stack
    ]
    # A short pass may escape every sample. Waits for its loader are not counted as input.
    loops = (past.stack(loader.stack) for loader in past.recording.loaders if not loader.wait_s)
    line = busiest_line(calls) or busiest_line(samples) or stacks.users_frame(next(loops, ()))
    return stacks.location(line)
