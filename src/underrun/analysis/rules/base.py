"""What a rule consists of, what it is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from underrun.analysis.evidence.history import RecordingView
from underrun.analysis.evidence.trace import TraceView
from underrun.analysis.intervals import Intervals
from underrun.records.causes import Cause
from underrun.records.findings import Finding, Site

MAIN_SHARE = 0.15
"""From this share of the time, a cause alone makes a job unhealthy."""


def found(
    variant: str | None = None,
    site: Site | None = None,
    place: str | None = None,
    cause: Cause = "",
    **measurements: object,
) -> Finding:
    """A rule's part of a finding. The rule's caller adds the cause and the time."""
    finding = Finding(cause, variant=variant, site=site, place=place)
    return with_measurements(finding, **measurements)


def with_measurements(finding: Finding, **measurements: object) -> Finding:
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in measurements.items()}
    known = {
        key: float(f"{value:.7g}") if type(value) is float else value
        for key, value in plain.items()
        if value is not None
    }
    return replace(finding, measurements=finding.measurements | known)


@dataclass(frozen=True)
class Rule:
    """How one cause shows in the evidence, and how it is worded."""

    describe: Callable[[Finding], str]
    next_step: Callable[[Finding], str | None] = lambda _: None
    """Advice that is no fix, such as what to look at."""
    sign: str | None = None
    """A pattern for the names of the host's events that show it in a trace."""
    claim: Callable[[TraceView, Intervals], Intervals] = lambda *_: Intervals.of()
    """The time of a trace that it explains. It gets the part that is still unclaimed."""
    measure_trace: Callable[[TraceView, Intervals], Finding] = lambda *_: found()
    """Is given the time that it got."""
    column: str | None = None
    """In which the agent's flight recorder times it."""
    measure_history: Callable[[RecordingView], Finding] = lambda _: found()
    find: Callable[[RecordingView], Finding | None] = lambda _: None
    """For what takes no share of the time, such as a hang. A cause found here is the verdict."""
