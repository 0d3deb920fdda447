"""Holds back the next trace while a range of the last one may still be open.

A range that opens under one run of the profiler and closes under the next writes to freed memory.
Ranges that C++ holds open around Python code cannot be closed from here: an operator's, an
`autograd.Function`'s, or a compiled region's. They are harmless if they close between two runs.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType

from . import dynamo

STILL_OPEN = "the job's steps end inside a range that stays open"
_OPERATOR_FILES = ("torch/autograd/function.py", "torch/_ops.py")


class OpenRanges:
    def __init__(self) -> None:
        self.unknown_end = False
        """A range was left open that is no operator's, so that nothing tells when it closes."""
        self._have_closed: Callable[[], bool] | None = None

    def note_stop(self, left_one_open: bool | None) -> None:
        """Called just after a stop, on its thread. None says that its events were lost."""
        if left_one_open is False:
            return
        if (frame := _outermost_operator()) is None:
            self.unknown_end |= bool(left_one_open)
            return
        if frame.f_trace is not None:  # A debugger uses it.
            self._have_closed = lambda: _outermost_operator() is None
            return
        # Holding the frame would keep its locals alive. A marker on it is freed as it returns.
        frame.f_trace = lambda *_: None
        marker = weakref.ref(frame.f_trace)
        self._have_closed = lambda: marker() is None or _outermost_operator() is None

    def are_closed(self) -> bool:
        if self._have_closed is not None and self._have_closed():
            self._have_closed = None
        # A fast range that opened with no profiler raises in the job if it closes under one.
        in_fast_range = any("_RecordFunctionFast" in each.f_code.co_names for each in _frames())
        return self._have_closed is None and not in_fast_range


def _outermost_operator() -> FrameType | None:
    found = None
    for frame in _frames():
        if frame.f_code.co_filename.endswith(_OPERATOR_FILES) or dynamo.is_compiled(frame.f_code):
            found = frame
    return found


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back
