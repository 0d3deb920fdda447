"""Which op, range or function some stretch of time belongs to."""

import re

import numpy as np

from underrun.analysis import names
from underrun.analysis.events import Events, Kind
from underrun.analysis.evidence.trace import TraceView
from underrun.analysis.intervals import Intervals
from underrun.frames import is_library
from underrun.records.findings import Site

_FRAME = re.compile(r"(?P<file>.+)\((?P<line>\d{1,9})\): (?P<function>.+)")


def place(trace: TraceView, time: Intervals) -> str | None:
    """The narrowest op, range or function that holds most of `time`."""
    return next((n for n in _holders(trace.host, time) if not re.match(names.STEP, n)), None)


def site(trace: TraceView, time: Intervals) -> Site | None:
    """The same among the job's own Python functions."""
    for name in _holders(trace.host.of_kind(Kind.FRAME), time):
        if (frame := _FRAME.fullmatch(name)) and not is_library(frame["file"]):
            return Site(frame["file"], int(frame["line"]), frame["function"])
    return None


def _holders(events: Events, time: Intervals) -> list[str]:
    held = events.by_name(time.within(events.start, events.end))
    holders = np.flatnonzero(held > time.total / 2)
    # Wrappers such as a module's `forward` nest in themselves, and then count as wider.
    narrowest = np.argsort(events.by_name(events.duration)[holders], kind="stable")
    return [events.names[index] for index in holders[narrowest]]
