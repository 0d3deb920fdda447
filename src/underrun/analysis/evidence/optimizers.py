"""Whether time is lost in an optimizer that works one parameter at a time."""

from typing import Any

from underrun.analysis import names
from underrun.analysis.evidence.trace import TraceView
from underrun.analysis.intervals import Intervals


def unfused(trace: TraceView, time: Intervals, least_share: float) -> dict[str, Any]:
    """Measurements of such an optimizer, if its step holds that share of the time."""
    steps = trace.host.named(names.OPTIMIZER_STEP)
    share = (steps.time & time).total / time.total
    heaviest = steps.heaviest(time.within(steps.start, steps.end))
    if not heaviest or share < least_share or trace.host.is_named("^aten::_fused_(ada|sgd)").any():
        return {}
    return {"optimizer": heaviest.partition("#")[2].removesuffix(".step"), "optimizer_ratio": share}
