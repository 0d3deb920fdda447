"""Other host code runs or sleeps."""

from underrun.analysis.causes import optimizer
from underrun.analysis.causes.base import Charge, Explanation
from underrun.analysis.events import Kind
from underrun.analysis.intervals import Intervals
from underrun.analysis.scene import Scene
from underrun.analysis.wording import percent, quoted, sentences, took

SIGN = r"^<built-in (function sleep|method acquire of _thread)"
ASK_FOR_STACKS = (
    "To name the function, profile with Python stacks: `underrun capture --stacks`, or "
    "`with_stack=True`."
)


def claim(scene: Scene, unclaimed: Intervals) -> Intervals:
    return scene.pauses


def explain(scene: Scene, charge: Charge) -> Explanation:
    pauses = scene.pauses.where(charge.time.within(scene.pauses.start, scene.pauses.end) > 0)
    ops = scene.aten_ops
    in_ops = (ops.time & charge.time).total / charge.time.total
    doing = "ran tensor ops on the CPU" if in_ops > 0.5 else "ran other code or slept"
    summary = sentences(
        f"{charge.waited} while {'the host' if charge.on_gpu else 'it'} {doing}: "
        f"{charge.rate(len(pauses), 'pause')}, the longest {took(charge.time.lengths.max())}.",
        charge.where or _position(scene, charge),
    )
    if in_ops > 0.5:
        op = ops.heaviest(charge.time.within(ops.start, ops.end)) or ""
        advice = (
            f"CPU ops, {quoted(op)} above all, fill {percent(in_ops)} of these pauses. Move their "
            "tensors to the GPU or, if they prepare the batch, into the DataLoader's workers."
        )
    elif (scene.host.named(SIGN).time & charge.time).total > charge.time.total / 2:
        advice = (
            "The training thread sleeps or waits for a lock there. Remove the wait, or hand the "
            "work that it waits for to a background thread and go on without it."
        )
    else:
        advice = sentences(
            "Move that work (logging, metrics, file or network calls) off the training thread, "
            "or do it every few hundred steps.",
            None if scene.host.is_kind(Kind.FRAME).any() else ASK_FOR_STACKS,
        )
    return Explanation(summary, optimizer.advice(scene, charge, 0.5) or advice)


def _position(scene: Scene, charge: Charge) -> str | None:
    """Without a name for the code, the ops on either side tell where in the loop it is."""
    longest = charge.time.lengths.argmax()
    middle = (charge.time.start[longest] + charge.time.end[longest]) / 2
    ops = scene.outer_ops
    sides = [
        f"{side} {quoted(ops.names[name])}"
        for side, found in (
            ("after", ops.name[ops.end <= middle][-1:]),
            ("before", ops.name[ops.start >= middle][:1]),
        )
        for name in found
    ]
    return f"The longest comes {' and '.join(sides)}." if sides else None
