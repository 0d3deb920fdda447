"""Charges every microsecond of the window to compute or to one cause."""

from underrun.analysis import places
from underrun.analysis.causes import (
    checkpoint,
    communication,
    compile,
    copy,
    gc,
    host,
    inconclusive,
    input,
    launch,
    sync,
    warmup,
)
from underrun.analysis.causes.base import CauseModule, Charge
from underrun.analysis.intervals import Intervals
from underrun.analysis.scene import Scene
from underrun.analysis.steps import Steps
from underrun.records.analysis import Finding, Part
from underrun.records.causes import Cause

Account = dict[Part, Intervals]

# In order of precedence: what the host is known to be doing comes before what is inferred.
CAUSES: dict[Cause, CauseModule] = {
    "compile": compile,
    "checkpoint": checkpoint,
    "gc": gc,
    "input": input,
    "inconclusive": inconclusive,
    "communication": communication,
    "warmup": warmup,
    "copy": copy,
    "sync": sync,
    "host": host,
    "launch": launch,
}
# A cause with less of the window than this is in the breakdown, but gets no finding.
_MENTION_SHARE = 0.02


def settle(scene: Scene) -> Account:
    """Disjoint sets that fill the window: `compute`, then the causes that got time, by size."""
    unclaimed = scene.window - scene.compute
    # During a collective, and between two queued kernels, what the host does is beside the point.
    certain: Account = {
        "communication": unclaimed & scene.collectives,
        "launch": launch.turnarounds(scene),
    }
    unclaimed -= certain["communication"] | certain["launch"]
    charged: Account = {}
    for cause, module in CAUSES.items():
        claimed = unclaimed & module.claim(scene, unclaimed)
        unclaimed -= claimed
        charged[cause] = claimed | certain.get(cause, Intervals.of())
    # Only a job with no GPU has time left: that of its ops, and of the Python between them.
    account: Account = {"compute": (scene.window & scene.compute) | unclaimed}
    by_size = sorted(charged.items(), key=lambda item: -item[1].total)
    return account | {cause: time for cause, time in by_size if len(time)}


def findings(scene: Scene, account: Account, steps: Steps) -> tuple[Finding, ...]:
    window_us = scene.window.total
    return tuple(
        _finding(scene, cause, time, steps)
        for cause, time in account.items()
        if cause != "compute" and time.total >= _MENTION_SHARE * window_us
    )


def _finding(scene: Scene, cause: Cause, time: Intervals, steps: Steps) -> Finding:
    window_us = scene.window.total
    # What the host does during a collective on the GPU says nothing of that collective.
    on_host = not (cause == "communication" and scene.is_collective.any())
    place = places.place(scene, time) if on_host else None
    location = places.location(scene, time) if on_host else None
    charge = Charge(time, window_us, steps.worth(time), scene.has_gpu, place, location)
    explanation = CAUSES[cause].explain(scene, charge)
    rest = window_us - time.total
    return Finding(
        cause,
        round(time.total, 3),
        round(time.total / window_us, 4),
        explanation.summary,
        explanation.advice,
        round(window_us / rest, 2) if rest >= 1 and cause != "inconclusive" else None,
        explanation.place or place,
        location,
    )
