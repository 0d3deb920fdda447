"""Python is collecting garbage."""

from underrun.analysis.evidence import stacks
from underrun.analysis.evidence.history import RecordingView, busiest_line
from underrun.analysis.evidence.trace import TraceView
from underrun.analysis.intervals import Intervals
from underrun.analysis.phrases import rate, stalled, took, waited
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding

SIGN = r"^underrun::gc$|^Python GC$|^<built-in function collect>$|^gc\.collect"


def claim(trace: TraceView, unclaimed: Intervals) -> Intervals:
    # A collection holds the interpreter's lock, so it stalls training from any thread.
    return trace.all_host.named(SIGN).time


def measure_trace(trace: TraceView, time: Intervals) -> Finding:
    runs = claim(trace, time)
    return found(count=len(runs), longest_us=runs.lengths.max())


def measure_history(history: RecordingView) -> Finding:
    # A collection holds the GIL, so a sample that falls due in one is taken as it ends.
    collecting = history.window & (history.spent["gc"] > history.duration / 3)
    samples = history.samples_in(collecting) + history.samples_in(collecting, "data")
    return found(site=busiest_line(s for s in samples if s.activity not in stacks.WAITING))


def describe(finding: Finding) -> str:
    if finding.source == "history":
        return stalled(finding, "Python's garbage collector")
    return (
        f"{waited(finding)} for Python's garbage collector: {rate(finding, 'collection')}, "
        f"the longest {took(finding.measurements['longest_us'])}."
    )


RULE = Rule(
    describe,
    sign=SIGN,
    claim=claim,
    measure_trace=measure_trace,
    column="gc",
    measure_history=measure_history,
)
