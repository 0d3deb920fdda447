"""Advice for an optimizer that works one parameter at a time, which several causes share."""

from underrun.analysis import names
from underrun.analysis.causes.base import Charge
from underrun.analysis.scene import Scene
from underrun.analysis.wording import percent

_FUSABLE = ("Adam", "AdamW", "SGD")
"""On CUDA, in every torch from 2.4. Adagrad came later."""


def advice(scene: Scene, charge: Charge, least_share: float) -> str | None:
    """`None` unless an unfused optimizer's step holds that share of the charge."""
    steps = scene.host.named(names.OPTIMIZER_STEP)
    share = (steps.time & charge.time).total / charge.time.total
    heaviest = steps.heaviest(charge.time.within(steps.start, steps.end))
    if not heaviest or share < least_share or scene.host.is_named("^aten::_fused_(ada|sgd)").any():
        return None
    name = heaviest.partition("#")[2].removesuffix(".step")
    fix = (
        "build it with `fused=True`"
        if name in _FUSABLE
        else "use its fused or `foreach=True` form if it has one, or `torch.compile` its step"
    )
    return f"The {name} optimizer's step holds {percent(share)} of this time: {fix}."
