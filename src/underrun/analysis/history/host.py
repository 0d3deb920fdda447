"""Which of the user's lines holds up the steps. The recorder says how long, and samples where."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from underrun.analysis.causes import checkpoint
from underrun.analysis.history import stacks
from underrun.analysis.history.past import SLOWER, Past, Sample
from underrun.analysis.history.timed import Explanation
from underrun.analysis.intervals import Floats
from underrun.analysis.wording import quoted
from underrun.records.recording import Frame

ADVICE = (
    "Move that work (logging, metrics, file or network calls) off the training thread, or do it "
    "less often."
)
_MIN_SAMPLES = 3
# More arithmetic would be spread over forward and backward, and backward is the larger. So one
# function is blamed only with this much of the added time, and code outside the model together.
_BLAME_SHARE = 0.55
# With no trace and no faster steps to compare with, a function must take this much of a step.
_STEADY_SHARE = 1 / 3
_SAVING = re.compile(r"(save|write)_?(checkpoint|ckpt|pretrained)|(checkpoint|ckpt)_?save")

Lines = dict[Frame, float]


@dataclass(frozen=True)
class Blame:
    line: Frame
    spent: Floats
    """In each step."""

    def explain(self, past: Past) -> Explanation:
        advice = checkpoint.ADVICE if self.is_saving(past) else ADVICE
        return Explanation(describe(past, self.line), advice, stacks.location(self.line))

    def is_saving(self, past: Past) -> bool:
        """Whether it is the untimed rest of a checkpoint: gathering state, syncing, uploading."""
        training = (s.stack for s in past.samples if s.activity == "backward")
        # A function that also trains is the loop, and any of its lines may be the slow one.
        loop = {frame.function for stack in training for frame in stack}
        site = past.site_frame("checkpoint")
        saver = site.function if site and loop and site.function not in loop else None
        saving = [
            any(frame.function == saver or _SAVING.search(frame.function) for frame in sample.stack)
            for sample in past.samples_in(past.window)
            if sample.frame == self.line and sample.activity in ("inside", "outside")
        ]
        return 2 * sum(saving) > len(saving)


def find(past: Past, traced: bool) -> Blame | None:
    return _grown(past) or (None if traced else _steady(past))


def line_for(past: Past, ratio: float) -> Frame | None:
    """The line behind pauses that a trace shows to take `ratio` of the time."""
    samples = [s for s in past.samples if s.phase is None and s.at_s >= past.start_s]
    shares = _shares(samples, "inside", "outside")
    if not past.uses_cuda:
        return _top(shares)[0]
    # The busiest line may merely be where the host waits for the GPU.
    functions = _by_function(shares).values()
    return _top(min(functions, key=lambda f: abs(sum(f.values()) - ratio), default={}))[0]


def describe(past: Past, line: Frame) -> str:
    tops = Counter(s.stack[0] for s in past.samples if s.frame == line and s.at_s >= past.start_s)
    top = max(tops, key=tops.__getitem__, default=line)
    call = "" if top == line else f", inside {quoted(top.function)} of {_short(top.file)}"
    return f"Most of it is at {stacks.location(line)}{call}."


def _grown(past: Past) -> Blame | None:
    """Compares where the slow steps of the window are with where the usual steps are."""
    usual_s = float(np.median(past.other[past.before if past.usual_s else past.window]))
    # A collection is no phase to a sample, and would pass for the line that set it off.
    sampled = past.spent["gc"] < past.other / 2
    slow = past.other > SLOWER * usual_s
    samples = past.samples_in(past.window & slow & sampled)
    if len(samples) < _MIN_SAMPLES:
        return None
    calm = past.samples_in(~slow & sampled & (past.before | past.window))
    slow_s = float(past.other[past.window & slow].mean())

    def added(activity: stacks.Activity) -> Lines:
        before = _shares(calm, activity)
        return {
            line: (share * slow_s - before.get(line, 0) * usual_s) / (slow_s - usual_s)
            for line, share in _shares(samples, activity).items()
        }

    outside = added("outside")
    line, share = _top(outside)[0], sum(outside.values())
    if share < _BLAME_SHARE:
        line, share = _top(added("inside"))
    if line is None or share < _BLAME_SHARE or _count(samples, line) < _MIN_SAMPLES:
        return None
    return Blame(line, np.where(slow, past.other - usual_s, 0) * min(share, 1))


def _steady(past: Past) -> Blame | None:
    samples = past.samples_in(past.window)
    line, share = _top(_shares(samples, "outside"))
    if line is None or share < _STEADY_SHARE or _count(samples, line) < _MIN_SAMPLES:
        return None
    return Blame(line, past.other * share)


def _shares(samples: Sequence[Sample], *activities: stacks.Activity) -> Lines:
    total_s = sum(sample.weight_s for sample in samples)
    shares: Lines = defaultdict(float)
    for sample in samples:
        if sample.frame and sample.activity in activities:
            shares[sample.frame] += sample.weight_s / total_s
    return shares


def _by_function(lines: Lines) -> dict[tuple[str, str], Lines]:
    functions: dict[tuple[str, str], Lines] = defaultdict(dict)
    for line, share in lines.items():
        functions[line.file, line.function][line] = share
    return functions


def _top(lines: Lines) -> tuple[Frame | None, float]:
    """The largest line of the largest function, and that function's share."""
    function = max(_by_function(lines).values(), key=lambda f: sum(f.values()), default={})
    return max(function, key=function.__getitem__, default=None), sum(function.values())


def _count(samples: Sequence[Sample], line: Frame) -> int:
    function = line.file, line.function
    return sum((s.frame.file, s.frame.function) == function for s in samples if s.frame)


def _short(file: str) -> str:
    return "/".join(file.split("/")[-2:])
