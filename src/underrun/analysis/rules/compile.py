"""The host is compiling."""

from underrun.analysis.evidence.steps import find_steps
from underrun.analysis.evidence.trace import TraceView
from underrun.analysis.intervals import Intervals
from underrun.analysis.phrases import stalled, took, waited
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding
from underrun.text import counted

SIGN = (
    r"^underrun::compile$|^dynamo$|^entire_(frame|backward)_compile$|\(dynamo_timed\)$"
    r"|_dynamo/convert_frame\.py\(\d+\): _compile$|_inductor/compile_fx\.py\(\d+\): compile_fx"
    r"|triton/compiler/compiler\.py\(\d+\): compile$|cpp_extension\.py\(\d+\): _jit_compile$"
)


def claim(trace: TraceView, unclaimed: Intervals) -> Intervals:
    return trace.host.named(SIGN).time


def measure_trace(trace: TraceView, time: Intervals) -> Finding:
    runs = claim(trace, time)
    recurs = len(runs) > 1 and find_steps(trace).worth(time) > 1
    variant = "recurring" if recurs else "once"
    return found(variant, count=len(runs), longest_us=runs.lengths.max())


def describe(finding: Finding) -> str:
    if finding.source == "history":
        return stalled(finding, "Compilation")
    m = finding.measurements
    return (
        f"{waited(finding)} for the compiler: {counted(m['count'], 'compilation')}, "
        f"the longest {took(m['longest_us'])}."
    )


def next_step(finding: Finding) -> str | None:
    if finding.variant == "recurring":
        return None
    return (
        "If this is only the job's start, profile later steps, and keep "
        "`TORCHINDUCTOR_CACHE_DIR` between runs."
    )


RULE = Rule(
    describe,
    next_step,
    SIGN,
    claim,
    measure_trace,
    column="compile",
    measure_history=lambda history: found("recurring", history.site("compile")),
)
