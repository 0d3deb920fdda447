"""Transfers are not overlapped with compute."""

import re

import numpy as np

from underrun.analysis import names
from underrun.analysis.causes import stops, sync
from underrun.analysis.causes.base import Charge, Explanation
from underrun.analysis.events import Events
from underrun.analysis.intervals import Intervals
from underrun.analysis.scene import Scene
from underrun.analysis.wording import quoted, sentences
from underrun.text import size

SIGN = rf"{names.COPY_CALL}|^aten::_?pin_memory$"


def transfers(scene: Scene) -> Intervals:
    return scene.gpu[scene.is_transfer].time - sync.readbacks(scene).time


def claim(scene: Scene, unclaimed: Intervals) -> Intervals:
    if not scene.has_gpu:
        return Intervals.of()
    moving = transfers(scene)
    calls = scene.host.named(names.COPY_CALL)
    staging = calls[moving.within(calls.start, calls.end) > 0].time
    pinning = scene.host.named("^aten::_?pin_memory$").time
    after = stops.aftermath(scene, stops.find_stops(scene).uploads, unclaimed - moving)
    return moving | staging | pinning | after


def explain(scene: Scene, charge: Charge) -> Explanation:
    copies = scene.gpu[scene.is_transfer]
    name = copies.heaviest(charge.time.within(copies.start, copies.end))
    if name is None:
        return Explanation(
            f"{charge.waited} while the host prepared copies.",
            "Let the DataLoader pin (`pin_memory=True`), and copy with `non_blocking=True`.",
        )
    copies = copies[copies.name == copies.names.index(name)]
    moved = float(copies.amount.sum())
    exposed = (transfers(scene) & charge.time).total
    summary = sentences(
        f"{charge.waited} for copies with no compute beside them."
        if exposed > charge.time.total / 2
        else f"{charge.waited} because copies block the host, which empties the GPU's queue.",
        f"Most is from {quoted(name)}: {charge.rate(len(copies), 'transfer')}"
        + (
            f", of {size(moved / len(copies))} on average, at "
            f"{size(moved / copies.duration.sum() * 1e6)}/s."
            if moved > 0
            else "."
        ),
        charge.location and charge.where,
    )
    return Explanation(summary, _advice(name, copies), name)


def _advice(name: str, copies: Events) -> str:
    upload = re.search(names.TO_GPU, name)
    if upload and np.median(copies.amount) <= sync.SMALL_BYTES:
        return (
            "These copies are tiny. Build constants once, on the GPU, and send the rest as one "
            "pinned tensor with `non_blocking=True`."
        )
    if upload and "Pinned" not in name:
        return sentences(
            "Pageable memory copies slowly and blocks the host." if "Pageable" in name else None,
            "Set `pin_memory=True` on the DataLoader, or pin the tensor, and copy with "
            "`.to(device, non_blocking=True)`. Send small types like uint8; convert on the GPU.",
        )
    if upload:
        return (
            "The memory is pinned already. Copy the next batch on a second CUDA stream, with "
            "`non_blocking=True`, while this one computes, or keep the data on the GPU."
        )
    if re.search(names.FROM_GPU, name):
        return (
            "Reduce results on the GPU before reading them. Copy what remains into pinned memory, "
            "with `non_blocking=True` on a second CUDA stream."
        )
    return (
        "Run copies between devices on their own stream, beside compute, and check with "
        "`nvidia-smi topo -m` that the GPUs have a direct link."
    )
