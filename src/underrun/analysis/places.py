"""Which op, range or function some stretch of time belongs to."""

import re
import sys

import numpy as np

from underrun.analysis import names
from underrun.analysis.events import Events, Kind
from underrun.analysis.intervals import Intervals
from underrun.analysis.scene import Scene

_FRAME = re.compile(r"(?P<file>.+)\((?P<line>\d+)\): (?P<function>.+)")
_LIBRARY = re.compile(r"^<|(^|[/\\])(torch|underrun|(site|dist)-packages)[/\\]|/lib/python\d")


def place(scene: Scene, time: Intervals) -> str | None:
    """The narrowest op, range or function that holds most of `time`."""
    return next((n for n in _holders(scene.host, time) if not re.match(names.STEP, n)), None)


def location(scene: Scene, time: Intervals) -> str | None:
    """The same among the job's own Python functions, as `file:line in function`."""
    for name in _holders(scene.host.of_kind(Kind.FRAME), time):
        if (frame := _FRAME.fullmatch(name)) and not _is_library(frame["file"]):
            return "{file}:{line} in {function}".format_map(frame.groupdict())
    return None


def _holders(events: Events, time: Intervals) -> list[str]:
    held = events.by_name(time.within(events.start, events.end))
    holders = np.flatnonzero(held > time.total / 2)
    # Wrappers such as a module's `forward` nest in themselves, and then count as wider.
    narrowest = np.argsort(events.by_name(events.duration)[holders], kind="stable")
    return [events.names[index] for index in holders[narrowest]]


def _is_library(file: str) -> bool:
    package = re.split(r"[/\\.]", file)[0]
    return bool(_LIBRARY.search(file)) or package in sys.stdlib_module_names
