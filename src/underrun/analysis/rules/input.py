"""The next batch is not ready."""

import numpy as np
from msgspec.structs import replace

from underrun.analysis import names
from underrun.analysis.events import Events, Kind
from underrun.analysis.evidence import stacks
from underrun.analysis.evidence.history import RecordingView, busiest_line
from underrun.analysis.evidence.trace import TraceView
from underrun.analysis.intervals import Intervals, count_within
from underrun.analysis.phrases import percent, quoted, sentences, stalled, took, waited
from underrun.analysis.rules.base import Rule, found, with_measurements
from underrun.records.findings import Finding
from underrun.text import counted

SIGN = r"^enumerate\(Data(Loader|Pipe)\)#|data_?loader\.py\(\d+\): __(next|iter)__$"
# What people call the ranges and functions that fetch and prepare data.
_HINT = (
    r"(?i)(?:^|: )[^:/]*(data[ _-]?(load|fetch)|(load|fetch|read)[ _-]?data|collate|preprocess"
    r"|(next|get|load|fetch|read)[ _-]?batch|batch[ _-]generator)[^:/]*$"
)
_ONE_WAIT_SHARE = 0.8
# An epoch begins by drawing seeds for the workers and the sampler, which takes a few ops.
_SEEDING_OPS = 8
# Shares of the time beyond which workers count as held back by that.
_THROTTLED_SHARE = 0.1
_WAITING_SHARE = 0.25
_BLOCKED_SHARE = 0.5
_FULL_SHARE = 0.9


def claim(trace: TraceView, unclaimed: Intervals) -> Intervals:
    # A loader on a prefetching thread holds up training only while the trainer has nothing to do.
    prefetching = trace.all_host.named(SIGN).time & (trace.pauses - trace.outer_ops.time)
    return trace.host.named(SIGN).time | _hinted(trace).time | prefetching | _restarts(trace)


def _restarts(trace: TraceView) -> Intervals:
    """From the seeding of a DataLoader's workers to the first batch that they deliver."""
    fetches = trace.host.named("^enumerate.*MultiProcessing")
    if not len(fetches):
        return Intervals.of()
    seeds = trace.aten_ops.named("^aten::random_$").start
    fetch = np.searchsorted(fetches.start, seeds)
    seeds, fetch = seeds[fetch < len(fetches)], fetch[fetch < len(fetches)]
    direct = count_within(trace.aten_ops.start, seeds, fetches.start[fetch]) <= _SEEDING_OPS
    direct &= count_within(trace.launches.start, seeds, fetches.start[fetch]) == 0
    return Intervals.of(seeds[direct], fetches.end[fetch[direct]])


def _hinted(trace: TraceView) -> Events:
    """A name is weak evidence: what runs the model is more than a loader, whatever its name."""
    hinted = trace.host[trace.host.is_named(_HINT) & trace.host.is_kind(Kind.RANGE, Kind.FRAME)]
    model = trace.host.named(f"{names.TRAINING}|{names.LAUNCH}")
    return hinted[count_within(model.start, hinted.start, hinted.end) == 0]


def measure_trace(trace: TraceView, time: Intervals) -> Finding:
    loaders = trace.all_host.named(SIGN)
    fetches = loaders.time if len(loaders) else _hinted(trace).time
    several = len(fetches) > 1
    if loaders.is_named("SingleProcess").any():
        variant = "no_workers"
    elif not loaders.is_named("MultiProcessing").any():
        variant = "no_loader"
    elif (_restarts(trace) & time).total > time.total / 2:
        variant = "restart"
    elif len(fetches) > 2 and fetches.lengths.max() > _ONE_WAIT_SHARE * fetches.total:
        variant = "slow_batch"
    else:
        variant = "slow_workers"
    return found(
        variant,
        median_fetch_us=np.median(fetches.lengths) if several else None,
        longest_fetch_us=fetches.lengths.max() if several else None,
        wait_ratio=fetches.total / (fetches.total + max(trace.window.total - time.total, 1)),
        should_pin=trace.has_gpu,
    )


def measure_history(history: RecordingView) -> Finding:
    if (loader := history.slowest_loader) is None:
        return found("slow_workers")
    waits = history.spent["input"][history.window]
    wait_ratio = waits.sum() / history.window_s
    # By whole steps, since the step that starts new workers has also waited for the old to end.
    mid_epoch = waits[history.column("restart")[history.window] == 0]
    restart_ratio = 1 - mid_epoch.mean() / waits.mean() if len(mid_epoch) else 1.0
    if loader.workers <= 0:
        cores = history.rate(lambda usage: usage.cpu_seconds)
        queued = history.rate(lambda usage: usage.runqueue_seconds) or 0.0
        blocked = cores is not None and 1 - cores - queued > _BLOCKED_SHARE * wait_ratio
        should_pin = bool(history.process.gpus) and not loader.pin_memory
        finding = found("no_workers", blocked=blocked, should_pin=should_pin)
    elif restart_ratio > 0.5:
        variant = "epoch_start" if loader.persistent else "restart"
        finding = found(variant, share=restart_ratio, persistent=loader.persistent)
    else:
        finding = _workers_limit(history, loader.workers)
    line = None if loader.workers else busiest_line(history.samples_in(history.window, "data"))
    finding = replace(finding, site=line or stacks.users_line(history.stack(loader.stack)))
    return with_measurements(
        finding, dataset=loader.dataset, workers=loader.workers, wait_ratio=wait_ratio
    )


def _workers_limit(history: RecordingView, workers: int) -> Finding:
    running = history.rate(lambda usage: usage.worker_cpu_seconds)
    if running is None:
        return found("slow_workers")
    queued = history.rate(lambda usage: usage.worker_runqueue_seconds) or 0.0
    throttled = history.rate(lambda usage: usage.throttled_seconds) or 0.0
    cores = history.rate(lambda usage: usage.cpu_seconds) or 0.0
    limit = next((p.usage.cpu_limit for p in reversed(history.points) if p.usage), None)
    if throttled > _THROTTLED_SHARE:
        return found("throttled", share=min(throttled, 1), cpu_limit=limit)
    if (blocked := 1 - (running + queued) / workers) > _BLOCKED_SHARE:
        return found("blocked", share=blocked)
    if queued / workers > _WAITING_SHARE:
        return found("no_core", share=min(queued / workers, 1))
    if limit and cores > _FULL_SHARE * limit:
        return found("all_cores", cores=cores, cpu_limit=limit)
    return found("too_few_workers", share=min(running / workers, 1))


def describe(finding: Finding) -> str:
    m = finding.measurements
    if finding.source == "history":
        return sentences(stalled(finding, "Waiting for batches"), _describe_loader(finding))
    return sentences(
        f"{waited(finding)} for the next batch.",
        "median_fetch_us" in m
        and f"Fetching one took {took(m['median_fetch_us'])} at the median and "
        f"{took(m['longest_fetch_us'])} at worst.",
        finding.variant == "no_loader"
        and not finding.site
        and finding.place
        and f"Most of it is in {quoted(finding.place)}.",
        _describe_loader(finding),
    )


def _describe_loader(finding: Finding) -> str | None:
    m = finding.measurements
    loader = f"The DataLoader of {quoted(m['dataset'])}" if "dataset" in m else "The DataLoader"
    workers, share = f"{loader} has {counted(m.get('workers', 0), 'worker')}", m.get("share", 0)
    short, of_the_time = f"{workers}, short of CPU", f"{percent(share)} of the time"
    match finding.variant:
        case "no_workers":
            return sentences(
                f"{loader} has `num_workers=0`, so batches load on the training thread.",
                m.get("blocked")
                and "It uses little CPU meanwhile: it is blocked on I/O or asleep.",
            )
        case "epoch_start" | "restart":
            amount = percent(min(share, 1)) if share else "Most"
            whose = f"the workers of {quoted(m['dataset'])}" if "dataset" in m else "the workers"
            doing = "load their first batch" if m.get("persistent") else "restart"
            return f"{amount} of the wait is at the start of an epoch, while {whose} {doing}."
        case "slow_batch":
            return "One batch took nearly all of the wait."
        case "slow_workers":
            return f"{workers}." if "workers" in m else "The DataLoader's workers do not keep up."
        case "blocked":
            return f"{workers}, blocked on I/O or asleep {of_the_time}."
        case "throttled":
            quota = f"quota of {m['cpu_limit']:.3g} cores" if m.get("cpu_limit") else "quota"
            return f"{short}: the cgroup's {quota} throttled the job {of_the_time}."
        case "no_core":
            return f"{short}: ready to run with no core {of_the_time}."
        case "all_cores":
            return f"{short}: the job uses {m['cores']:.2g} of {m['cpu_limit']:.3g} cores."
        case "too_few_workers":
            return f"{workers}, which is too few: busy {of_the_time}, with cores to spare."
    return None


RULE = Rule(
    describe,
    sign=SIGN,
    claim=claim,
    measure_trace=measure_trace,
    column="data",
    measure_history=measure_history,
)
