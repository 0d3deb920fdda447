"""Python stacks: samples of the training thread, and a picture of every thread."""

from __future__ import annotations

import gc
import operator
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain, compress
from types import FrameType
from typing import Any, NamedTuple

Frame = tuple[str, int, str]
"""File, line and function."""
Stack = tuple[Frame, ...]
"""Innermost first."""

MAX_SAMPLES = 4096
MAX_DEPTH = 128
MAX_THREADS = 128
_AGENT = os.path.dirname(__file__)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class Sample(NamedTuple):
    at: float
    weight_s: float
    """The time that it stands for, as the rate varies."""
    stack: Stack
    phase: str | None


class Sampler:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._frames: dict[Frame, Frame] = {}

    def sample(self, thread: int, now: float, weight_s: float, phase: str | None) -> bool:
        """Takes one sample, and tells whether the thread has moved since the last."""
        if len(self._frames) > MAX_SAMPLES:
            self._frames.clear()
        shared = self._frames.setdefault
        stack = tuple(
            [shared(frame, frame) for frame in walk(_uncollected(sys._current_frames).get(thread))]
        )
        moved = not self.samples or self.samples[-1].stack != stack
        self.samples.append(Sample(now, weight_s, stack, phase))
        return moved


def walk(frame: FrameType | None) -> Stack:
    """A stack without the agent's own frames. Locals are not read: that would keep them alive."""
    stack: list[Frame] = []
    while frame is not None and len(stack) < MAX_DEPTH:
        code = frame.f_code
        if not code.co_filename.startswith(_AGENT):
            stack.append((code.co_filename, frame.f_lineno or 0, code.co_name))
        frame = _uncollected(partial(getattr, frame, "f_back"))
    return tuple(stack)


def all_threads() -> list[tuple[int, str, Stack]]:
    """The identity, name and stack of every thread but the caller's."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = _uncollected(sys._current_frames)
    del frames[threading.get_ident()]
    threads = [(ident, names.get(ident, "native"), walk(top)) for ident, top in frames.items()]
    return threads[-MAX_THREADS:]  # The oldest come last.


def is_library(file: str) -> bool:
    installed = "/site-packages/" in file or "/dist-packages/" in file
    return installed or file.startswith((_STANDARD_LIBRARY, _AGENT, "<frozen"))


def _uncollected(function: Callable[[], Any]) -> Any:
    """Calls a function, written in C, that makes frame objects for another thread's stack."""
    if sys.version_info[:2] != (3, 11):
        return function()
    # Python 3.11 can collect garbage in there. That can deadlock (cpython#106883), or let the
    # other thread return from the frame, which is then read and written after it is gone.
    # One call into C turns collection off and back on, so that no other thread sees it off.
    results: list[Any] = []
    restore = compress([gc.enable], results)
    calls = chain([gc.isenabled, gc.disable, function], restore)
    results.extend(map(getattr(operator, "call"), calls))  # noqa: B009
    return results.pop(2)
