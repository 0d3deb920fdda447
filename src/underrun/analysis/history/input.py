"""Why the next batch is not ready: the loader's settings, and what its workers were doing."""

import math

import numpy as np

from underrun.analysis.history import stacks
from underrun.analysis.history.past import Past, Reading, busiest_line
from underrun.analysis.history.timed import Explanation
from underrun.analysis.wording import percent, quoted, sentences
from underrun.records.recording import Loader
from underrun.text import counted

# Shares of the time beyond which workers count as held back by that.
_THROTTLED_SHARE = 0.1
_WAITING_SHARE = 0.25
_BLOCKED_SHARE = 0.5
_FULL_SHARE = 0.9
_MOST_WORKERS = 16
_CHEAPER = "make samples cheaper: decode, resize and tokenize ahead of time"
_STORAGE = "copy the data to a local disk, or pack small files into shards"


def explain(past: Past) -> Explanation:
    waited = past.spent["input"][past.window]
    if (loader := _slowest_loader(past)) is None:
        return Explanation(None, f"Raise the DataLoader's `num_workers`, or {_CHEAPER}.", None)
    line = None if loader.workers else busiest_line(past.samples_in(past.window, "data"))
    location = stacks.location(line or stacks.users_frame(past.stack(loader.stack)))
    # By whole steps, since the step that starts new workers has also waited for the old to end.
    mid_epoch = waited[past.column("restart")[past.window] == 0]
    restarts = float(1 - mid_epoch.mean() / waited.mean()) if len(mid_epoch) else 1.0
    if loader.workers <= 0:
        detail, advice = _no_workers(past, loader)
    elif restarts > 0.5:
        detail, advice = _restarts(loader, restarts)
    else:
        detail, advice = _workers(past, loader)
    return Explanation(detail, advice, location)


def _slowest_loader(past: Past) -> Loader | None:
    which, waited = past.column("loader")[past.window], past.spent["input"][past.window]
    waits = [waited[which == index].sum() for index in range(len(past.recording.loaders[:64]))]
    return past.recording.loaders[int(np.argmax(waits))] if waits else None


def _no_workers(past: Past, loader: Loader) -> tuple[str, str]:
    waited_s = float(past.spent["input"][past.window].sum())
    # To keep up, workers together must load a batch in the time of the rest of a step.
    needed = math.ceil(waited_s / max(past.window_s - waited_s, waited_s / _MOST_WORKERS)) + 1
    cores = _rate(past, lambda usage: usage.cpu_seconds)
    queued = _rate(past, lambda usage: usage.runqueue_seconds) or 0.0
    blocked = cores is not None and 1 - cores - queued > _BLOCKED_SHARE * waited_s / past.window_s
    pin = " and `pin_memory=True`" if past.process.gpus and not loader.pin_memory else ""
    return sentences(
        f"The DataLoader of {quoted(loader.dataset)} has too few workers: with `num_workers=0`, "
        "batches load on the training thread.",
        "It uses little CPU meanwhile: it is blocked on I/O or asleep." if blocked else None,
    ), sentences(
        f"Set `num_workers={min(needed, _MOST_WORKERS)}` or more, with "
        f"`persistent_workers=True`{pin}.",
        f"If it waits for storage, {_STORAGE}." if blocked else None,
    )


def _restarts(loader: Loader, share: float) -> tuple[str, str]:
    at_starts = f"{percent(min(share, 1))} of that is at the start of an epoch"
    if loader.persistent:
        return (
            f"{at_starts}, while the workers of {quoted(loader.dataset)} load its first batch.",
            "Make epochs longer: repeat the data in the sampler, so that prefetching never stops.",
        )
    return (
        f"{at_starts}: the workers of {quoted(loader.dataset)} restart each epoch.",
        "Set `persistent_workers=True` in the DataLoader.",
    )


def _workers(past: Past, loader: Loader) -> tuple[str, str]:
    count = loader.workers
    whose = f"The DataLoader of {quoted(loader.dataset)} has {counted(count, 'worker')}"
    running = _rate(past, lambda usage: usage.worker_cpu_seconds)
    if running is None:
        return f"{whose}.", f"If the job has idle cores, raise `num_workers`. If not, {_CHEAPER}."
    queued = _rate(past, lambda usage: usage.worker_runqueue_seconds) or 0.0
    throttled = _rate(past, lambda usage: usage.throttled_seconds) or 0.0
    cores = _rate(past, lambda usage: usage.cpu_seconds) or 0.0
    limit = next((m.usage.cpu_limit for m in reversed(past.points) if m.usage), None)
    more_cores = f"More workers will not help. Give the job more cores, or {_CHEAPER}."
    blocked = 1 - (running + queued) / count
    if blocked > _BLOCKED_SHARE and throttled <= _THROTTLED_SHARE:
        return (
            f"{whose}, blocked on I/O or asleep {percent(blocked)} of the time.",
            f"If they wait for storage, {_STORAGE}. More workers hide latency at little cost.",
        )
    if throttled > _THROTTLED_SHARE:
        quota = f" of {limit:.3g} cores" if limit else ""
        return (
            f"{whose}, short of CPU: the cgroup's quota{quota} throttled the job "
            f"{percent(min(throttled, 1))} of the time.",
            f"More workers will not help. Raise the job's CPU limit, or {_CHEAPER}.",
        )
    if queued / count > _WAITING_SHARE:
        share = percent(min(queued / count, 1))
        return f"{whose}, short of CPU: ready to run with no core {share} of the time.", more_cores
    if limit and cores > _FULL_SHARE * limit:
        return f"{whose}, short of CPU: the job uses {cores:.2g} of {limit:.3g} cores.", more_cores
    waiting = float(past.spent["input"][past.window].sum()) / past.window_s
    needed = math.ceil(count / max(1 - waiting, 1 / _MOST_WORKERS))
    return (
        f"{whose}, which is too few: busy {percent(min(running / count, 1))} of the time, with "
        "cores to spare.",
        f"Raise `num_workers` to {needed}, or as far as the job's cores allow. Beyond that, "
        f"{_CHEAPER}.",
    )


def _rate(past: Past, counter: Reading) -> float | None:
    """How fast one of the process's counters rose from the start of the window."""
    readings = [reading for reading in past.readings(counter) if reading[0] >= past.start_s]
    if len(readings) < 2 or readings[-1][0] <= readings[0][0]:
        return None
    return max(readings[-1][1] - readings[0][1], 0) / (readings[-1][0] - readings[0][0])
