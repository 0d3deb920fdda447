"""Python is collecting garbage."""

from underrun.analysis.causes.base import Charge, Explanation
from underrun.analysis.intervals import Intervals
from underrun.analysis.scene import Scene
from underrun.analysis.wording import sentences, took

_EXPLICIT = r"^<built-in function collect>$|^gc\.collect"
SIGN = rf"^underrun::gc$|^Python GC$|{_EXPLICIT}"


def claim(scene: Scene, unclaimed: Intervals) -> Intervals:
    # A collection holds the interpreter's lock, so it stalls training from any thread.
    return scene.trace.host.named(SIGN).time


def explain(scene: Scene, charge: Charge) -> Explanation:
    runs = claim(scene, charge.time)
    summary = sentences(
        f"{charge.waited} for Python's garbage collector: {charge.rate(len(runs), 'collection')}, "
        f"the longest {took(runs.lengths.max())}.",
        charge.location and charge.where,
    )
    freeze = "Call `gc.freeze()` once the model and data are built, so that collections skip them."
    if scene.trace.host.is_named(_EXPLICIT).any():
        return Explanation(summary, f"Take `gc.collect()` out of the training loop. {freeze}")
    return Explanation(
        summary,
        f"{freeze} Take any `gc.collect()` out of the loop. If that is not enough, call "
        "`gc.disable()`, and collect every few hundred steps, on all ranks in the same step.",
    )
