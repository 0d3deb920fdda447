"""Where the steps of a trace begin and end."""

from dataclasses import dataclass

import numpy as np

from underrun.analysis import names
from underrun.analysis.events import Events, Kind
from underrun.analysis.evidence.trace import TraceView, outermost
from underrun.analysis.intervals import Floats, Intervals, count_within

# A profiler that stops just after `step()` leaves a last step that is this short, or shorter.
_STUB_SHARE = 0.1


@dataclass(frozen=True)
class Steps:
    numbers: list[int]
    host_start: Floats
    host_end: Floats
    start: Floats
    end: Floats
    """A step is over once the GPU has finished its work, which may be long after the host has."""

    def __len__(self) -> int:
        return len(self.numbers)

    def worth(self, time: Intervals) -> float:
        """How many steps' worth `time` is, or 0 if most of it lies outside the steps.

        A window may hold more than its whole steps, so their count would overstate each one's part.
        """
        inside = time.within(self.start[:1], self.end[-1:]).sum()
        return float(len(self) * time.total / inside) if inside >= time.total / 2 else 0


def find_steps(trace: TraceView) -> Steps:
    marked = _without_stub(trace, outermost(trace.host.named(names.STEP)))
    if len(marked):
        numbers = [int(marked.names[name].partition("#")[2]) for name in marked.name]
        start, end = marked.start, marked.end
    else:
        optimizers = trace.host.named(names.OPTIMIZER_STEP)
        ends = outermost(optimizers[optimizers.name == optimizers.name[-1:]]).end
        start, end = ends[:-1], ends[1:]
        numbers = list(range(len(end)))
    if trace.raw.cut_short or trace.gpu_stops_early:
        whole = int(np.searchsorted(end, trace.end, "right"))
        numbers, start, end = numbers[:whole], start[:whole], end[:whole]
    return Steps(numbers, start, end, _caught_up(trace, start), _caught_up(trace, end))


def _without_stub(trace: TraceView, steps: Events) -> Events:
    if len(steps) < 2:
        return steps
    work = trace.host.start[trace.host.is_kind(Kind.OP, Kind.CALL)]
    counts = count_within(work, steps.start, steps.end)
    stub = all(v[-1] <= _STUB_SHARE * np.median(v[:-1]) for v in (counts, steps.duration))
    return steps[np.arange(len(steps) - stub)]


def _caught_up(trace: TraceView, times: Floats) -> Floats:
    """When the GPU finished the computing that the host had issued by each of these times."""
    gpu = trace.gpu
    # Work with no recorded launch was issued before any launched work that runs after it.
    issued = np.fmin(trace.launched_at, gpu.start)
    tied = np.flatnonzero(trace.launch_of >= 0)
    if len(tied):
        leftover = (trace.launch_of < 0) & (gpu.lane == gpu.lane[tied[0]])
        issued[: tied[0]][leftover[: tied[0]]] = -np.inf
    order = np.argsort(issued, kind="stable")
    finished = np.maximum.accumulate(np.r_[trace.start, gpu.end[order]])
    done = np.maximum(times, finished[np.searchsorted(issued[order], times)])
    return np.minimum(done, trace.end)
