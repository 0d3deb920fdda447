"""The next batch is not ready."""

import numpy as np

from underrun.analysis import names
from underrun.analysis.causes.base import Charge, Explanation
from underrun.analysis.events import Events, Kind
from underrun.analysis.intervals import Intervals, count_within
from underrun.analysis.scene import Scene
from underrun.analysis.wording import sentences, took

SIGN = r"^enumerate\(Data(Loader|Pipe)\)#|data_?loader\.py\(\d+\): __(next|iter)__$"
# What people call the ranges and functions that fetch and prepare data.
_HINT = (
    r"(?i)(?:^|: )[^:/]*(data[ _-]?(load|fetch)|(load|fetch|read)[ _-]?data|collate|preprocess"
    r"|(next|get|load|fetch|read)[ _-]?batch|batch[ _-]generator)[^:/]*$"
)
_ONE_WAIT_SHARE = 0.8
# An epoch begins by drawing seeds for the workers and the sampler, which takes a few ops.
_SEEDING_OPS = 8


def claim(scene: Scene, unclaimed: Intervals) -> Intervals:
    # A loader on a prefetching thread holds up training only while the trainer has nothing to do.
    prefetching = scene.trace.host.named(SIGN).time & (scene.pauses - scene.outer_ops.time)
    return scene.host.named(SIGN).time | _hinted(scene).time | prefetching | _restarts(scene)


def _restarts(scene: Scene) -> Intervals:
    """From the seeding of a DataLoader's workers to the first batch that they deliver."""
    fetches = scene.host.named("^enumerate.*MultiProcessing")
    if not len(fetches):
        return Intervals.of()
    seeds = scene.aten_ops.named("^aten::random_$").start
    fetch = np.searchsorted(fetches.start, seeds)
    seeds, fetch = seeds[fetch < len(fetches)], fetch[fetch < len(fetches)]
    direct = count_within(scene.aten_ops.start, seeds, fetches.start[fetch]) <= _SEEDING_OPS
    direct &= count_within(scene.launches.start, seeds, fetches.start[fetch]) == 0
    return Intervals.of(seeds[direct], fetches.end[fetch[direct]])


def _hinted(scene: Scene) -> Events:
    """A name is weak evidence: what runs the model is more than a loader, whatever its name."""
    hinted = scene.host[scene.host.is_named(_HINT) & scene.host.is_kind(Kind.RANGE, Kind.FRAME)]
    model = scene.host.named(f"{names.BACKWARD}|{names.OPTIMIZER_STEP}|{names.LAUNCH}")
    return hinted[count_within(model.start, hinted.start, hinted.end) == 0]


def explain(scene: Scene, charge: Charge) -> Explanation:
    loaders = scene.trace.host.named(SIGN)
    fetches = loaders.time if len(loaders) else _hinted(scene).time
    summary = sentences(
        f"{charge.waited} for the next batch.",
        f"Fetching one took {took(float(np.median(fetches.lengths)))} at the median and "
        f"{took(fetches.lengths.max())} at worst."
        if len(fetches) > 1
        else None,
        charge.where if charge.location or not len(loaders) else None,
    )
    return Explanation(summary, _advice(scene, loaders, fetches, charge))


def _advice(scene: Scene, loaders: Events, fetches: Intervals, charge: Charge) -> str:
    if loaders.is_named("SingleProcess").any():
        # To keep up, workers together must load a batch in the time of the rest of a step.
        needed = int(np.ceil(fetches.total / max(charge.window_us - charge.time.total, 1))) + 1
        return (
            "The DataLoader has `num_workers=0`, so batches load on the training thread. "
            f"Set `num_workers={min(needed, 16)}` or more, with `persistent_workers=True`"
            f"{' and `pin_memory=True`' if charge.on_gpu else ''}."
        )
    if not loaders.is_named("MultiProcessing").any():
        return (
            "Prepare batches ahead of the loop: move this work into the Dataset of a DataLoader "
            "with `num_workers` above 0, or do it once, offline."
        )
    if (_restarts(scene) & charge.time).total > charge.time.total / 2:
        return (
            "Most of the wait is at the start of an epoch, when the DataLoader starts its workers. "
            "Set `persistent_workers=True`, or make epochs longer."
        )
    if len(fetches) > 2 and fetches.lengths.max() > _ONE_WAIT_SHARE * fetches.total:
        return (
            "One batch took nearly all of the wait. If an epoch began there, set "
            "`persistent_workers=True`; otherwise raise `prefetch_factor` to ride out slow samples."
        )
    return (
        "The DataLoader's workers do not keep up. If the job has idle CPU cores, raise "
        "`num_workers`. If not, make samples cheaper: decode and resize ahead of time. If the "
        "workers wait for storage, copy the data to a local disk."
    )
