"""The host keeps stopping to read results back."""

import re

import numpy as np

from underrun.analysis import names
from underrun.analysis.causes import optimizer, stops
from underrun.analysis.causes.base import Charge, Explanation
from underrun.analysis.events import Events
from underrun.analysis.intervals import Intervals
from underrun.analysis.scene import Scene, enclosing
from underrun.analysis.wording import quoted, sentences

SIGN = rf"{names.SYNC_CALL}|^aten::(item|_local_scalar_dense)$"
# Up to this size a copy's time is latency and not bandwidth: it is a round trip, not a transfer.
SMALL_BYTES = 64 * 1024
_SMALL_US = 10
_ADVICE = (
    (
        "item|_local_scalar_dense",
        "Take `.item()`, `float()` and printing of GPU tensors out of the loop: accumulate on the "
        "GPU with `total += loss.detach()`, and read the value every few hundred steps.",
    ),
    (
        "is_nonzero|equal|allclose",
        "An `if` or `assert` on a GPU tensor reads it back. Use `torch.where` or check less often.",
    ),
    (
        "nonzero|index|masked_select|unique|where|repeat_interleave|bincount",
        "This op's output size depends on the data, so the host must wait for it. Replace boolean "
        "indexing with `torch.where` or a multiplication by the mask, which keep shapes fixed.",
    ),
    (
        "::(to|_to_copy|copy_)$",
        "Keep results on the GPU in place of `.cpu()`, `.numpy()` or `.tolist()`, and copy them "
        "in one batch, with `non_blocking=True` into pinned memory.",
    ),
    (
        "Synchronize",
        "Take `torch.cuda.synchronize()` and its like out of the loop. Time with CUDA events, and "
        "order streams with `wait_stream`.",
    ),
    (
        "",
        "This op reads a result back. Move it out of the loop, or run it every few hundred steps.",
    ),
)


def readbacks(scene: Scene) -> Events:
    copies = scene.gpu.named(names.FROM_GPU)
    unsized = np.isnan(copies.amount)
    return copies[np.where(unsized, copies.duration <= _SMALL_US, copies.amount <= SMALL_BYTES)]


def claim(scene: Scene, unclaimed: Intervals) -> Intervals:
    if not scene.has_gpu:
        return Intervals.of()
    return readbacks(scene).time | stops.aftermath(scene, stops.find_stops(scene).reads, unclaimed)


def explain(scene: Scene, charge: Charge) -> Explanation:
    reads = stops.find_stops(scene).reads
    ops = enclosing(scene.aten_ops, reads)
    culprit = (ops if len(ops) > len(reads) / 2 else reads).heaviest()
    trips = len(stops.round_trips(scene, reads)[0]) or len(readbacks(scene))
    summary = sentences(
        f"{charge.waited} because the host stops for results, which empties the GPU's queue: "
        f"{charge.rate(trips, 'round trip')}{f', most from {quoted(culprit)}' if culprit else ''}.",
        charge.location and charge.where,
    )
    advice = next(text for pattern, text in _ADVICE if re.search(pattern, culprit or "item"))
    return Explanation(summary, optimizer.advice(scene, charge, 0.5) or advice, culprit)
