"""Turns py-spy's stacks into a `Recording`, which has no steps."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from underrun.monitor.pyspy import Stack, ThreadSamples
from underrun.records.recording import Frame, Loader, Recording, StackSample, Thread, WorkerSample

_LEARNING = re.compile(r"(^|/)torch/(optim/(?!lr_)|autograd/(graph|__init__)\.py)")
_MODEL = re.compile(r"(^|/)torch/(nn/(modules/|functional)|cuda/graphs)")
_LOADER = re.compile(r"(^|/)torch(/utils/data|data/stateful_dataloader)/\w*dataloader\.py$")
_MOST_WORKER_SAMPLES = 16_384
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
    samples: list[StackSample] = []
    in_workers: list[WorkerSample] = []
    for stretch in stretches:
        own = list(_samples(stretch, training, table))
        samples += own
        in_workers += _worker_samples(stretch, pid, own, table)
    loaders = _loaders(training, len(in_workers) / len(samples), table)
    latest = next(filter(None, (merged(stretch.threads, pid) for stretch in stretches[::-1])))
    enough = _LASTING_SHARE * max(len(thread.stacks) for thread in latest)
    others = (t for t in latest if t.id != training.id and len(t.stacks) >= enough)
    named = tuple(
        Thread(t.name, t is training, table.index(t.stacks[-1])) for t in (training, *others)
    )
    now_s = stretches[-1].ended_s
    taken_at = time.time() - (time.monotonic() - now_s)
    return Recording(
        taken_at,
        now_s,
        *table.contents(),
        threads=named,
        samples=tuple(samples),
        loaders=loaders,
        worker_samples=tuple(in_workers[-_MOST_WORKER_SAMPLES:] if loaders else ()),
    )


def merged(threads: Iterable[ThreadSamples], pid: int) -> list[ThreadSamples]:
    """Each of the process's threads once, with its stacks from every stretch."""
    found: dict[str, ThreadSamples] = {}
    for thread in threads:
        if thread.pid == pid:
            found.setdefault(thread.id, thread._replace(stacks=[])).stacks.extend(thread.stacks)
    return list(found.values())


def is_worker(threads: Iterable[ThreadSamples]) -> bool:
    return any(_in_worker_loop(stack) for thread in threads for stack in thread.stacks)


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


def _samples(stretch: Stretch, training: ThreadSamples, table: _Table) -> Iterator[StackSample]:
    """They are spread evenly over the stretch."""
    threads, span_s = merged(stretch.threads, training.pid), stretch.ended_s - stretch.began_s
    stacks = next((thread.stacks for thread in threads if thread.id == training.id), [])
    most = max((len(thread.stacks) for thread in threads), default=0)
    for number, stack in enumerate(stacks, 1):
        at_s = stretch.began_s + span_s * number / len(stacks)
        yield StackSample(at_s, span_s / most, table.index(stack), None)


def _worker_samples(
    stretch: Stretch, pid: int, training: Sequence[StackSample], table: _Table
) -> list[WorkerSample]:
    """Each gets the time of the training thread's sample that is nearest in order."""
    found = []
    for thread in stretch.threads:
        if training and pid != thread.pid and pid in thread.lineage:
            for number, stack in enumerate(thread.stacks):
                if inner := _in_worker_loop(stack):
                    beside = training[number * len(training) // len(thread.stacks)]
                    found.append(WorkerSample(beside.at_s, beside.weight_s, table.index(inner), 0))
    return sorted(found, key=lambda sample: sample.at_s)


def _loaders(training: ThreadSamples, workers: float, table: _Table) -> tuple[Loader, ...]:
    """From outside, all workers seem to be of the loader that the job waits for most."""
    waits = Counter(s for s in training.stacks if any(_LOADER.search(f.file) for f in s))
    fetches = sum(n for s, n in waits.items() if any(frame.function == "fetch" for frame in s))
    if not workers or 2 * fetches >= waits.total():  # The one that it waits for has no workers.
        return ()
    stack, count = table.index(max(waits, key=waits.__getitem__)), math.ceil(workers - 0.1) or 1
    return (Loader("", count, pin_memory=False, stack=stack, batches=0, restarts=0, wait_s=0.0),)


def _in_worker_loop(stack: Stack) -> Stack:
    """Empty outside a DataLoader worker. A forked one has its parent's frames below these."""
    loops = (n for n, f in enumerate(stack, 1) if f.function == "_worker_loop" and f.library)
    return stack[: next(loops, 0)]
