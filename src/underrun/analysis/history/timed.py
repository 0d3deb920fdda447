"""Checkpoints, compilation and garbage collection: the agent times them, and knows the place."""

from collections.abc import Callable
from typing import NamedTuple

from underrun.analysis.causes import checkpoint
from underrun.analysis.history import stacks
from underrun.analysis.history.past import Past, busiest_line
from underrun.records.causes import Cause


class Explanation(NamedTuple):
    detail: str | None
    advice: str
    location: str | None


def _checkpoint(past: Past) -> Explanation:
    return Explanation(None, checkpoint.ADVICE, past.site("checkpoint"))


def _compile(past: Past) -> Explanation:
    return Explanation(
        None,
        "The job keeps recompiling: run with `TORCH_LOGS=recompiles` to see which guard fails. If "
        "shapes vary, pad them to a few sizes or pass `dynamic=True` to `torch.compile`; pass "
        "changing numbers as tensors.",
        past.site("compile"),
    )


def _gc(past: Past) -> Explanation:
    # A collection holds the GIL, so a sample that falls due in one is taken as it ends.
    collecting = past.window & (past.spent["gc"] > past.duration / 3)
    samples = [
        s for s in past.samples_in(collecting) if s.activity not in ("backward", "collective")
    ]
    return Explanation(
        None,
        "Take any `gc.collect()` out of the training loop, and call `gc.freeze()` once the model "
        "and data are built, so that collections skip them. If that is not enough, call "
        "`gc.disable()`, and collect only every few hundred steps, on all ranks in the same step.",
        stacks.location(busiest_line(samples)),
    )


EXPLAIN: dict[Cause, Callable[[Past], Explanation]] = {
    "checkpoint": _checkpoint,
    "compile": _compile,
    "gc": _gc,
}
