"""Turns py-spy's stacks into a `Recording`, which has no steps."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from underrun.monitor.pyspy import Stack, ThreadSamples
from underrun.records.recording import Frame, Recording, StackSample, Thread

_LEARNING = re.compile(r"(^|/)torch/(optim/(?!lr_)|autograd/(graph|__init__)\.py)")
_MODEL = re.compile(r"(^|/)torch/(nn/(modules/|functional)|cuda/graphs)")
_LASTING_SHARE = 0.8
"""A thread with fewer of a stretch's samples than this may have ended."""


class Stretch(NamedTuple):
    """One run of py-spy, which keeps the order of its samples and not their times."""

    began_s: float
    ended_s: float
    threads: list[ThreadSamples]


def of_dump(threads: Sequence[ThreadSamples]) -> Recording:
    """It holds only threads."""
    training = max(threads, key=lambda t: (t.owns_gil, _is_main(t)), default=None)
    table = _Table()
    named = tuple(Thread(t.name, t is training, table.index(t.stacks[-1])) for t in threads)
    return Recording(time.time(), 0.0, *table.contents(), threads=named)


def of_samples(pid: int, stretches: Sequence[Stretch]) -> Recording:
    """The process must be in one of the stretches."""
    threads = [thread for stretch in stretches for thread in stretch.threads]
    training = max(merged(threads, pid), key=_likeness_to_training)
    table = _Table()
    samples = _samples(stretches, lambda t: (t.pid, t.id) == (pid, training.id), table)
    latest = next(own for s in stretches[::-1] if (own := merged(s.threads, pid)))
    enough = _LASTING_SHARE * max(len(thread.stacks) for thread in latest)
    others = (t for t in latest if t.id != training.id and len(t.stacks) >= enough)
    named = tuple(
        Thread(t.name, t is training, table.index(t.stacks[-1])) for t in (training, *others)
    )
    now_s = stretches[-1].ended_s
    taken_at = time.time() - (time.monotonic() - now_s)
    return Recording(taken_at, now_s, *table.contents(), threads=named, samples=samples)


def merged(threads: Iterable[ThreadSamples], pid: int) -> list[ThreadSamples]:
    """Each of the process's threads once, with its stacks from every stretch."""
    found: dict[str, ThreadSamples] = {}
    for thread in threads:
        if thread.pid == pid:
            found.setdefault(thread.id, thread._replace(stacks=[])).stacks.extend(thread.stacks)
    return list(found.values())


def is_worker(threads: Iterable[ThreadSamples]) -> bool:
    """Of a DataLoader. One that was forked has its parent's frames below its own."""
    frames = (frame for thread in threads for frame in thread.stacks[-1])
    return any(frame.function == "_worker_loop" and frame.library for frame in frames)


def runs_a_model(threads: Iterable[ThreadSamples]) -> bool:
    return any(_count(thread, _LEARNING) or _count(thread, _MODEL) for thread in threads)


def _likeness_to_training(thread: ThreadSamples) -> tuple[bool, bool, bool, bool, int]:
    """A main thread that only waits for another leaves the training to that one."""
    own_code = any(not frame.library for stack in set(thread.stacks) for frame in stack)
    joins = all(any(map(_is_a_join, stack[:2])) for stack in set(thread.stacks))
    leads = _is_main(thread) and not joins
    learning, model = _count(thread, _LEARNING), _count(thread, _MODEL)
    return learning > 0, learning + model > 0, leads, own_code and not joins, learning + model


def _count(thread: ThreadSamples, files: re.Pattern[str]) -> int:
    """Of its different stacks. An import runs the same files, but as modules."""
    stacks = (s for s in set(thread.stacks) if not any("importlib" in f.file for f in s))
    return sum(any(files.search(frame.file) for frame in stack) for stack in stacks)


def _is_a_join(frame: Frame) -> bool:
    return frame.file.endswith("threading.py") and frame.function in ("join", "_shutdown")


def _is_main(thread: ThreadSamples) -> bool:
    return thread.name == "MainThread" or thread.id == str(thread.pid)


class _Table:
    """Numbers stacks and their frames."""

    def __init__(self) -> None:
        self._stacks: dict[Stack, int] = {}

    def index(self, stack: Stack) -> int:
        return self._stacks.setdefault(stack, len(self._stacks))

    def contents(self) -> tuple[tuple[Frame, ...], tuple[tuple[int, ...], ...]]:
        frames: dict[Frame, int] = {}
        stacks = tuple(tuple(frames.setdefault(f, len(frames)) for f in s) for s in self._stacks)
        return tuple(frames), stacks


def _samples(
    stretches: Sequence[Stretch], wanted: Callable[[ThreadSamples], bool], table: _Table
) -> tuple[StackSample, ...]:
    """Each thread's are spread evenly over their stretch."""
    found = []
    for began_s, ended_s, threads in stretches:
        for thread in filter(wanted, threads):
            most = max(len(t.stacks) for t in threads if t.pid == thread.pid)
            gap_s, weight_s = (ended_s - began_s) / len(thread.stacks), (ended_s - began_s) / most
            for number, stack in enumerate(thread.stacks, 1):
                at_s = began_s + number * gap_s
                found.append(StackSample(at_s, weight_s, table.index(stack), None))
    return tuple(sorted(found, key=lambda sample: sample.at_s))
