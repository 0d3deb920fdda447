"""One process's steps and samples, split into the window to explain and the time before it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from underrun.analysis.evidence import files, stacks
from underrun.analysis.evidence.stacks import Activity, Stack
from underrun.analysis.intervals import Floats, Intervals, Ints, Mask
from underrun.records.captures import Capture, CapturedProcess
from underrun.records.causes import Cause
from underrun.records.findings import Site
from underrun.records.recording import GpuPoint, Loader, NodeContext, Recording, StackSample
from underrun.records.samples import ProcessUsage

Reading = Callable[[ProcessUsage], float | None]

SLOWER = 1.25
"""Steps that take this many times the usual have slowed down, beyond their own noise."""
_CHUNKS_IN_A_WINDOW = 4
_SHORTEST_STEP_S = 1e-9
_MOST_LOADERS = 64
_HIT_SHARE = 0.25
_PAUSED_SHARE = 0.05
# Slower steps are more than a blip once they have taken this much of the window.
_LASTING_SHARE = 0.15
# A host fills the GPU's queue sooner than this, so steps that are quick for longer are a pace.
_RUN_AHEAD_S = 1.0
BUSY = 0.8
"""Utilization from which a GPU counts as busy."""


class LocatedSample(NamedTuple):
    """A stack sample, with its step and its line."""

    step: int
    """An index into the steps. One past the last for the step that was under way."""
    at_s: float
    weight_s: float
    phase: str | None
    stack: Stack
    line: Site | None
    """The user's."""
    activity: Activity


class RecordingView:
    """What a process's flight recorder and the daemon's samples show of it.

    Arrays have an item for each recorded step. Times are on the process's clock.
    """

    def __init__(
        self,
        capture: Capture,
        process: CapturedProcess,
        recording: Recording,
        context: NodeContext,
        span_s: float,
        columns: Mapping[Cause, str],
        traced_steps: int,
        from_onset: bool = True,
    ) -> None:
        """`columns` has the recorder's column for each cause that the agent times.

        With `from_onset`, the window leaves out its steps from before a slowdown that still lasts.
        """
        self.capture, self.process = capture, process
        self.traced_steps = traced_steps
        self.recording, self.context = recording, context
        self.epoch_s = recording.taken_at - recording.now_s
        """Added to a time, gives seconds since the epoch."""
        self.trigger_s = min(capture.created_at - self.epoch_s, recording.now_s)
        self._rows = files.rows(recording)
        self.ended_s: Floats = self._rows["ended_at"]
        self.duration = np.maximum(self.column("duration"), _SHORTEST_STEP_S)
        self.began_s = self.ended_s - self.duration - self.column("evaluation")
        self.spent = {c: np.minimum(self.column(n), self.duration) for c, n in columns.items()}
        self.other = np.maximum(self.duration - sum(self.spent.values()), 0)
        earlier = self.ended_s <= self.trigger_s
        from_its_end_s = np.cumsum((self.duration * earlier)[::-1])[::-1] - self.duration
        # The step that was under way at the trigger joins it.
        self.window: Mask = (self.began_s < self.trigger_s) & (from_its_end_s < span_s)
        self.skipped_steps = _onset(self.duration[self.window]) if from_onset else 0
        lead = np.flatnonzero(self.window)[: self.skipped_steps]
        self.window[lead] = False
        self.window_s, self.steps = float(self.duration[self.window].sum()), int(self.window.sum())
        self.step_s = self.window_s / (self.steps or 1)
        self.start_s = float(next(iter(self.began_s[self.window]), self.trigger_s - span_s))
        self.before = self._at_the_usual_pace(earlier & ~self.window)
        """Steps from before the job slowed down. There are none if it did not."""
        if not self.before.any() and self.duration[lead].sum() >= _RUN_AHEAD_S:
            self.before[lead] = True
        self.usual_s = float(self.duration[self.before].mean()) if self.before.any() else None

        self.has_workers = any(loader.workers for loader in recording.loaders)
        training = (self.stack(thread.stack) for thread in recording.threads if thread.training)
        self.training_stack = next(training, ())
        self.points = context.process_history.get(process.pid, ())
        self.uses_cuda = any(point.gpu_allocated_bytes for point in self.points)
        """Its training thread then runs ahead of the work, and any line may wait for the GPU."""
        series = [context.gpu_history.get(uuid, ()) for uuid in process.gpus]
        self.gpu_points = [p for points in series for p in points if p.at <= capture.created_at]
        """Of its GPUs, up to the trigger. A MIG instance has none."""
        known = [ratio for points in series for ratio in self._utilization_in_steps(points)]
        self.utilization = sum(known) / len(known) if known else None
        """The mean over the window."""
        evaluation_s = float(self.column("evaluation")[self.window].sum())
        self.evaluation_ratio = evaluation_s / (evaluation_s + self.window_s or 1)
        """Of the time that the window spans. It is in no step, but it is in `utilization`."""

    def column(self, name: str) -> Floats:
        """Time in a column that the agent lacks is a part of `other`."""
        return self._rows.get(name, np.zeros_like(self.ended_s)).clip(min=0)

    def stack(self, index: int) -> Stack:
        return tuple(self.recording.frames[frame] for frame in self.recording.stacks[index])

    def site(self, phase: str) -> Site | None:
        """The user's line that last entered a phase."""
        index = self.recording.sites.get(phase)
        return None if index is None else stacks.users_line(self.stack(index))

    @cached_property
    def slowest_loader(self) -> Loader | None:
        """The one that the window's steps waited for longest."""
        which, waited = self.column("loader")[self.window], self.column("data")[self.window]
        loaders = self.recording.loaders[:_MOST_LOADERS]
        waits = [waited[which == index].sum() for index in range(len(loaders))]
        return loaders[int(np.argmax(waits))] if waits else None

    @cached_property
    def samples(self) -> list[LocatedSample]:
        """Those since the first recorded step began, or all if there is none."""
        first_s = self.began_s[0] if len(self.began_s) else -np.inf
        return self._located(s for s in self.recording.samples if s.at_s >= first_s)

    def samples_of_start(self) -> list[LocatedSample]:
        """Those up to the end of the first step, if the capture is of a whole run."""
        # Only `underrun profile` gives a window to a capture that no trigger set off.
        is_whole_run = self.capture.trigger == "manual" and self.context.window_s
        if not (is_whole_run and 0 < len(self.began_s) == self.recording.step_count - 1):
            return []
        return self._located(s for s in self.recording.samples if s.at_s < self.began_s[0])

    def _located(self, samples: Iterable[StackSample]) -> list[LocatedSample]:
        raw = [sample for sample in samples if sample.weight_s > 0]
        read = {}
        for index in {sample.stack for sample in raw}:
            stack = self.stack(index)
            read[index] = stack, stacks.users_line(stack), stacks.activity(stack)
        steps = np.searchsorted(self.ended_s, [sample.at_s for sample in raw]).tolist()
        return [
            LocatedSample(step, s.at_s, s.weight_s, s.phase, *read[s.stack])
            for step, s in zip(steps, raw, strict=True)
        ]

    def samples_in(self, steps: Mask, phase: str | None = None) -> list[LocatedSample]:
        return [
            s for s in self.samples if s.phase == phase and s.step < len(steps) and steps[s.step]
        ]

    def readings(self, read: Reading) -> list[tuple[float, float]]:
        """One figure of the process's usage wherever it is known, each after its time."""
        values = ((m.at - self.epoch_s, read(m.usage)) for m in self.points if m.usage)
        return [(at_s, value) for at_s, value in values if value is not None]

    def rate(self, counter: Reading) -> float | None:
        """How fast one of the process's counters rose from the start of the window."""
        readings = [reading for reading in self.readings(counter) if reading[0] >= self.start_s]
        if len(readings) < 2 or readings[-1][0] <= readings[0][0]:
            return None
        return max(readings[-1][1] - readings[0][1], 0) / (readings[-1][0] - readings[0][0])

    def in_window(self, at: float) -> bool:
        return at - self.epoch_s >= self.start_s

    def utilization_during(self, times: Intervals) -> float | None:
        """The mean of the readings that lie mostly in those times."""
        known = []
        for uuid in self.process.gpus:
            points = self.context.gpu_history.get(uuid, ())
            at_s = np.array([point.at for point in points]) - self.epoch_s
            inside = times.within(at_s[:-1], at_s[1:]) > np.diff(at_s) / 2
            ratios = (point.utilization_ratio for point in compress(points[1:], inside))
            known += [ratio for ratio in ratios if ratio is not None]
        return sum(known) / len(known) if known else None

    def _utilization_in_steps(self, points: Sequence[GpuPoint]) -> Iterator[float]:
        """A reading is the mean since the one before, so it may reach back before the window, or
        into the pause of an earlier capture."""
        paused = Intervals.of(self.ended_s[:-1], self.began_s[1:])
        at_s = np.array([point.at for point in points]) - self.epoch_s
        unpaused = paused.within(at_s[:-1], at_s[1:]) <= _PAUSED_SHARE * np.diff(at_s)
        for (previous, point), counts in zip(pairwise(points), unpaused, strict=True):
            inside = self.in_window(previous.at) and point.at <= self.capture.created_at
            if counts and inside and point.utilization_ratio is not None:
                yield point.utilization_ratio

    def _at_the_usual_pace(self, steps: Mask) -> Mask:
        """Judged by stretches, since a slowdown may have begun long before the window."""
        baseline_s = self.context.baseline_step_s
        if not baseline_s or self.step_s < SLOWER * baseline_s:
            return np.zeros_like(steps)
        stretch = (self.start_s - self.ended_s[steps]) // (self.window_s / _CHUNKS_IN_A_WINDOW)
        _, group, counts = np.unique(stretch, return_inverse=True, return_counts=True)
        usual = steps.copy()
        is_usual = np.bincount(group, self.duration[steps]) < SLOWER * baseline_s * counts
        usual[steps] = is_usual[group]
        return usual


def hits(times: Floats) -> Ints:
    """The steps that hold most of these times, without the noise of the rest."""
    typical_s = (times**2).sum() / (times.sum() or 1)  # The stall of the average second lost.
    return np.flatnonzero((times > 0) & (times >= _HIT_SHARE * typical_s))


def _onset(duration: Floats) -> int:
    """How many of these steps came before a slowdown that still lasts. They would dilute it."""
    if len(duration) < 2:
        return 0
    split = int(np.cumsum(duration.mean() - duration)[:-1].argmax()) + 1
    usual_s, later = duration[:split].mean(), duration[split:]
    slow = split + hits((later - usual_s).clip(min=0))
    lasting = len(slow) > 2 and later.sum() >= _LASTING_SHARE * duration.sum()
    if not lasting or later.mean() < SLOWER * usual_s:
        return 0
    # The steps between two stalls are quick too. Each stall keeps its share of those.
    gaps = np.diff(slow)
    if slow[0] < gaps.max() or len(duration) - slow[-1] > 2 * gaps.max():
        return 0
    return int(np.clip(len(duration) - round(len(slow) * gaps.mean()), 0, split))


def busiest_line(samples: Iterable[LocatedSample]) -> Site | None:
    """The user's line that has the most time."""
    lines: Counter[Site] = Counter()
    for sample in samples:
        if sample.line:
            lines[sample.line] += round(sample.weight_s * 1e6)
    return max(lines, key=lines.__getitem__, default=None)
