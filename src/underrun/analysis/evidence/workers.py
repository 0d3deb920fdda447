"""What a DataLoader and its workers were doing while the job waited for a batch."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from underrun.analysis.evidence import history as histories
from underrun.analysis.evidence import stacks
from underrun.analysis.evidence.history import LocatedSample, RecordingView
from underrun.analysis.evidence.stacks import Stack
from underrun.records.findings import Site
from underrun.records.recording import Loader

# With less of the loading than this under the user's lines, a library's dataset is what is slow.
_USERS_SHARE = 0.25
_ANSWERS_PER_WORKER = 4
_LEAST_ANSWERS = 6
_LOADER = re.compile(r"(^|/)torch(/utils/data|data/stateful_dataloader)/\w*dataloader\.py$")
_QUEUES = re.compile(r"(^|/)(multiprocessing/|(queue|selectors|threading)\.py$)")
_SHARING = re.compile(r"(^|/)torch/(storage\.py$|multiprocessing/)")


def busiest_line(history: RecordingView, loader: Loader) -> Site | None:
    """The user's line that takes most of its workers' time, whether it trains or evaluates.

    `None` if it has no workers, none answered, or their time goes to no code of the user's.
    """
    return users_line(loading(history, loader))


def users_line(samples: Sequence[LocatedSample]) -> Site | None:
    own_s = sum(sample.weight_s for sample in samples if sample.line)
    enough = own_s >= _USERS_SHARE * sum(sample.weight_s for sample in samples)
    return histories.busiest_line(samples) if enough else None


def library_call(samples: Sequence[LocatedSample], line: Site | None) -> dict[str, Any]:
    """The library's function that most of the samples at a line are in, as measurements."""
    at_the_line = [sample for sample in samples if line in (None, sample.line) and sample.stack]
    tops = Counter((sample.stack[0].file, sample.stack[0].function) for sample in at_the_line)
    for (file, function), _ in tops.most_common(1):
        if not line or file != line.file:
            return {"inside_function": function, "inside_file": "/".join(file.split("/")[-2:])}
    return {}


def loading(history: RecordingView, loader: Loader) -> list[LocatedSample]:
    """The samples in which a worker was at work on the dataset, since the window began."""
    return [sample for sample in _answers(history, loader) if _is_loading(sample.stack)]


def loading_workers(
    history: RecordingView, loader: Loader, waits: Sequence[LocatedSample]
) -> float | None:
    """How many were loading, on average, at these samples. A wait for loading has at least one."""
    instants = {sample.at_s for sample in waits}
    answers = [sample for sample in _answers(history, loader) if sample.at_s in instants]
    if len(answers) < max(_LEAST_ANSWERS, _ANSWERS_PER_WORKER * loader.workers):
        return None
    return loader.workers * sum(_is_loading(sample.stack) for sample in answers) / len(answers)


def in_sampler(waits: Sequence[LocatedSample]) -> list[LocatedSample]:
    """Those of the training thread's samples, each with only the sampler's frames."""
    found = []
    for sample in waits:
        stack = sample.stack
        depth = next((n for n, frame in enumerate(stack) if _LOADER.search(frame.file)), None)
        if depth is None:
            continue
        function, inner = stack[depth].function, stack[:depth]
        begins = function in ("__init__", "_reset") and any(f.function == "__iter__" for f in inner)
        if begins or function == "_next_index":
            found.append(sample._replace(stack=inner, line=_line(inner, stack[depth:])))
    return found


def is_receiving(stack: Stack) -> bool:
    """Whether the training thread is unpacking a batch that a worker has finished."""
    return any(_SHARING.search(f.file) and f.function.startswith("rebuild") for f in stack)


def _answers(history: RecordingView, loader: Loader) -> list[LocatedSample]:
    recording, loop = history.recording, history.stack(loader.stack)
    index = next((n for n, one in enumerate(recording.loaders) if one is loader), None)
    raw = [s for s in recording.worker_samples if s.loader == index and s.at_s >= history.start_s]
    read = {}
    for number in {sample.stack for sample in raw}:
        stack = history.stack(number)
        read[number] = stack, _line(stack, loop), stacks.activity(stack)
    return [LocatedSample(0, s.at_s, s.weight_s, "data", *read[s.stack]) for s in raw]


def _line(stack: Stack, loop: Stack) -> Site | None:
    """An installed package's line counts only if the job itself is one."""
    return stacks.users_line(stack, installed_too=all(frame.library for frame in loop))


def _is_loading(stack: Stack) -> bool:
    """Rather than waiting for an index, or putting a batch in shared memory."""
    if len(stack) < 2 or (stack[-1].function == "_worker_loop" and _QUEUES.search(stack[-2].file)):
        return False
    return not _SHARING.search(stack[0].file)
