"""Python stacks: samples of the training thread, and a picture of every thread.

Another thread's stack is read in one atomic call. If that thread ran while a frame of it was held
here, the frame's locals would outlive their function, and be finalized on the agent's thread.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from itertools import accumulate, chain, islice, repeat, takewhile
from operator import attrgetter, methodcaller
from sys import _current_frames
from typing import NamedTuple

from . import atomic, get_ident

Frame = tuple[str, int, str]
"""File, line and function."""
Stack = tuple[Frame, ...]
"""Innermost first."""

MAX_SAMPLES = 4096
MAX_DEPTH = 128
MAX_THREADS = 128
AGENT_DIRECTORY = os.path.dirname(__file__)
_describe = attrgetter("f_code.co_filename", "f_lineno", "f_code.co_name")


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
        stack = self._shared(of_thread(thread))
        moved = not self.samples or self.samples[-1].stack != stack
        self.samples.append(Sample(now, weight_s, stack, phase))
        return moved

    def is_fetching(self) -> bool:
        """Whether the latest sample is in a Dataset or a `collate_fn`."""
        return any(map(_is_fetch, self.samples[-1].stack))

    def retake(self, thread: int) -> None:
        """Gives the latest sample the thread's stack of now, if it is still fetching."""
        if any(map(_is_fetch, stack := of_thread(thread))):
            self.samples[-1] = self.samples[-1]._replace(stack=self._shared(stack))

    def _shared(self, stack: Stack) -> Stack:
        if len(self._frames) > MAX_SAMPLES:
            self._frames.clear()
        return tuple([self._frames.setdefault(frame, frame) for frame in stack])


def here() -> Stack:
    """The caller's stack."""
    found: list[Frame] = []
    frame = sys._getframe().f_back
    while frame is not None and len(found) < MAX_DEPTH:
        found.append(_describe(frame))
        frame = frame.f_back
    return _without_agent(found)


def of_thread(thread: int) -> Stack:
    """For the agent's thread alone, where no collection can begin in the middle of this."""
    top = map(methodcaller("get", thread), atomic.call(_current_frames))
    # The iterators hold the frame that they have reached, so they get no name that outlives this.
    found = list(
        map(
            _describe,
            islice(takewhile(bool, accumulate(chain(top, repeat("f_back")), getattr)), MAX_DEPTH),
        )
    )
    return _without_agent(found)


def python_threads() -> list[tuple[int, int, str]]:
    """The identity, id in the kernel and name of each thread that `threading` knows."""
    running = vars(threading)["_active"].values  # `enumerate` would hold the job's Thread objects.
    describe = attrgetter("_ident", "_native_id", "_name")
    found = list(map(describe, chain.from_iterable(atomic.call(running))))
    # A subclass may keep something of its own in `_name`.
    return [(ident, tid, name if type(name) is str else "unnamed") for ident, tid, name in found]


def all_threads() -> list[tuple[int, str, Stack]]:
    """The identity, name and stack of every thread but the caller's."""
    names = {ident: name for ident, _, name in python_threads()}
    idents = list(chain.from_iterable(atomic.call(_current_frames)))
    others = [ident for ident in idents if ident != get_ident()][-MAX_THREADS:]  # Oldest last.
    return [(ident, names.get(ident, "native"), of_thread(ident)) for ident in others]


def _without_agent(frames: list[Frame]) -> Stack:
    return tuple([(file, line or 0, name) for file, line, name in frames if not is_agent(file)])


def _is_fetch(frame: Frame) -> bool:
    return frame[0].endswith("/torch/utils/data/_utils/fetch.py")


def is_agent(file: str) -> bool:
    return file.startswith(AGENT_DIRECTORY)
