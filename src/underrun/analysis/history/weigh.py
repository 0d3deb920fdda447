"""Weighs one process's history with its trace.

A trace sees a few steps in full, and the history sees every step in outline. So the trace decides
between the causes on the GPU, and the history decides about what comes and goes.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from underrun.analysis import verdict
from underrun.analysis.causes.host import ASK_FOR_STACKS
from underrun.analysis.history import chart, cpu, gpus, hang, host, memory, stacks, stalls
from underrun.analysis.history.past import TIMED, Past
from underrun.analysis.history.stalls import Stalls
from underrun.analysis.wording import percent, sentences
from underrun.records.analysis import Finding, TraceAnalysis
from underrun.records.captures import Verdict
from underrun.records.history import History, Remark, Stall
from underrun.text import counted, duration

# A stack sample cannot tell these from host code: each is time spent at some line.
_LIKE_HOST_CODE = ("sync", "copy", "launch", "communication", "warmup", "input")
_STEADY_SHARE = 0.8
# A cause is rare with less of the time than this, over this many times the traced steps.
_RARE_SHARE = 0.05
_RARE_STEPS = 10


def weigh(trace: TraceAnalysis, pasts: Sequence[Past]) -> TraceAnalysis:
    """`pasts` are windows to choose from, shortest first. `trace` may have no steps."""
    windows = [(past, stalls.find(past, bool(trace.step_count))) for past in reversed(pasts)]
    past, found = max(windows, key=lambda w: (w[1].grew, w[1].main.ratio if w[1].main else 0))
    found = _short_of_cpu(found, past) or _without_lookalikes(found, trace, past)
    on_a_gpu = trace.host_only or bool(past.process.gpus) or past.uses_cuda
    trace = _informed(replace(trace, host_only=on_a_gpu and not trace.gpu), past, found)
    hung = None if trace.step_count else hang.find(past)
    ending = hung[1] if hung else memory.find(past)
    judged = ending or _from_stalls(trace, past, found) or _from_doubt(trace, past)
    remarks = () if ending else _remarks(judged or trace.verdict, past)
    history = History(
        past.process.pid,
        past.recording.step_count or None,
        round(past.window_s, 6),
        past.steps,
        past.usual_s and round(1e6 * past.usual_s, 3),
        () if hung else found.found,
        judged is not None,
        remarks,
        hung[0] if hung else None,
        () if trace.step_count else chart.threads(past),
        chart.draw(past, found.spent),
    )
    return replace(trace, verdict=gpus.add(judged or trace.verdict, remarks), history=history)


def _remarks(judged: Verdict, past: Past) -> tuple[Remark, ...]:
    # Where the training thread waits for workers, what counts is whether they have cores.
    starved = judged.cause == "input" and any(loader.workers for loader in past.recording.loaders)
    short = None if starved else cpu.remark(past)
    return (short, *gpus.remarks(past)) if short else gpus.remarks(past)


def _traced_ratio(trace: TraceAnalysis) -> float:
    return trace.breakdown_us.get(trace.verdict.cause, 0) / (trace.window_us or 1)


def _short_of_cpu(found: Stalls, past: Past) -> Stalls | None:
    """Waiting for a core stretches every line and stall, so it comes before them."""
    if (waiting := cpu.stall(past)) is None:
        return None
    timed = (stall for stall in found.found if stall.cause != "host")
    return Stalls((waiting, *timed), True, past.spent)


def _without_lookalikes(found: Stalls, trace: TraceAnalysis, past: Past) -> Stalls:
    """Drops a `host` stall that is in every step, if the trace charges that time elsewhere."""
    stall = next((stall for stall in found.found if stall.cause == "host"), None)
    if stall is None or trace.verdict.cause not in _LIKE_HOST_CODE:
        return found
    if trace.verdict.cause == "communication" and _waits_elsewhere(stall, trace, past):
        return found
    steady = (found.spent["host"][past.window] > 0).mean() >= _STEADY_SHARE
    traced_s = trace.breakdown_us.get("host", 0) / trace.step_count / 1e6
    if not steady or traced_s >= past.step_s * stall.ratio / 2:
        return found
    rest = tuple(other for other in found.found if other is not stall)
    return Stalls(rest, found.grew and found.found[0] is not stall, past.spent)


def _waits_elsewhere(stall: Stall, trace: TraceAnalysis, past: Past) -> bool:
    """Whether the job waits for its peers inside its collectives, rather than at the stall's line.

    Without a GPU, a trace takes any pause after a collective for a wait on its handle. A line
    that does wait on one was in the samples before the slowdown too.
    """
    if trace.gpu or trace.host_only or past.uses_cuda or not past.usual_s:
        return False
    usual = past.samples_in(past.before)
    at_the_line = sum(stacks.location(sample.frame) == stall.location for sample in usual)
    return at_the_line <= sum(sample.activity == "collective" for sample in usual)


def _informed(trace: TraceAnalysis, past: Past, found: Stalls) -> TraceAnalysis:
    """The trace's findings, with the lines that only the history knows."""
    known = {stall.cause: stall for stall in found.found}
    findings = tuple(_located(f, known.get(f.cause), past) for f in trace.findings)
    trace = replace(trace, findings=findings)
    doubted = trace.verdict.cause == "inconclusive"
    return trace if doubted else replace(trace, verdict=verdict.judge(trace))


def _located(finding: Finding, stall: Stall | None, past: Past) -> Finding:
    if finding.cause == "host" and (line := host.line_for(past, finding.ratio)):
        where = None if finding.location else host.describe(past, line)
        return replace(
            finding,
            summary=sentences(finding.summary, where),
            advice=finding.advice.replace(ASK_FOR_STACKS, "").strip(),
            location=stacks.location(line),
        )
    if stall and finding.cause == "input":
        finding = replace(finding, advice=stall.advice)
    location = stall.location if stall else past.site(finding.cause)
    return replace(finding, location=location or finding.location)


def _from_stalls(trace: TraceAnalysis, past: Past, found: Stalls) -> Verdict | None:
    if (main := found.main) is None:
        return None
    traced = trace.verdict.cause
    # The traced steps stand for the time that the stall leaves.
    outweighed = traced != main.cause and _traced_ratio(trace) * (1 - main.ratio) > main.ratio
    if outweighed and not (found.grew or traced == "inconclusive" or _is_rare(trace, past)):
        return None
    missed = (
        trace.step_count and trace.breakdown_us.get(main.cause, 0) < _RARE_SHARE * trace.window_us
    )
    lesser = [f"{s.cause} {percent(s.ratio)}" for s in found.found[1:] if s.ratio >= _RARE_SHARE]
    summary = sentences(
        main.summary,
        _pace(past),
        f"The {counted(trace.step_count, 'traced step')} did not show it." if missed else None,
        f"Lesser causes: {', '.join(lesser)}." if lesser else None,
    )
    return Verdict(main.cause, summary, main.advice, location=main.location)


def _from_doubt(trace: TraceAnalysis, past: Past) -> Verdict | None:
    """With no stall to name, where the trace cannot be taken at its word."""
    cause, busy = trace.verdict.cause, past.utilization
    fed = past.uses_cuda and (busy or 0) > 1 - verdict.MAIN_SHARE
    if not trace.step_count or (trace.host_only and (fed or cause in ("healthy", "inconclusive"))):
        return _unseen(trace, past)
    if not _is_rare(trace, past):
        return None
    rest = {part: us for part, us in trace.breakdown_us.items() if part != cause}
    findings = tuple(finding for finding in trace.findings if finding.cause != cause)
    judged = verdict.judge(
        replace(trace, breakdown_us=rest, window_us=sum(rest.values()), findings=findings)
    )
    if judged.cause == "healthy" and trace.host_only:
        return _unseen(trace, past)
    chance = (
        f"The trace also caught a {cause} stall, which is left out: those took under "
        f"{percent(_RARE_SHARE)} of the last {duration(past.window_s)}."
    )
    return replace(judged, summary=sentences(judged.summary, chance))


def _is_rare(trace: TraceAnalysis, past: Past) -> bool:
    """Whether the trace's cause is a stall that chance put among its steps."""
    cause = trace.verdict.cause
    if cause not in TIMED or past.steps < _RARE_STEPS * trace.step_count:
        return False
    hit = sum(
        s.breakdown_us.get(cause, 0) > verdict.MAIN_SHARE * s.duration_us for s in trace.steps
    )
    rare = past.spent[cause][past.window].sum() < _RARE_SHARE * past.window_s
    return bool(rare) and 2 * hit < len(trace.steps)


def _unseen(trace: TraceAnalysis, past: Past) -> Verdict:
    """The verdict when no trace shows the work, and the history shows no stall."""
    location = stacks.location(stacks.users_frame(past.training_stack))
    if not past.steps:
        return Verdict(
            "inconclusive",
            sentences(
                "No whole step was recorded.",
                f"The training thread is at {location}." if location else None,
            ),
            "Capture again once the job makes steps. A loop with no optimizer must call "
            "`underrun.step()`.",
            location=location,
        )
    busy = past.utilization
    summary = sentences(
        f"No stall for data, checkpoints, garbage collection, compilation or host code stands out "
        f"in the last {counted(past.steps, 'step')}.",
        _pace(past),
        None if busy is None else f"GPU utilization was {percent(busy)}.",
        "The trace has only the host's side." if trace.step_count else "There is no trace.",
    )
    more = "A trace with GPU events would show more: `underrun analyze` reads the job's own."
    if not trace.host_only:
        if past.usual_s:
            return Verdict("inconclusive", summary, "Profile the job, and use `underrun analyze`.")
        return Verdict("healthy", summary, "Nothing keeps the training thread waiting for long.")
    if (busy or 0) >= gpus.BUSY:
        return Verdict("healthy", summary, f"Nothing keeps the GPU waiting for long. {more}")
    return Verdict("inconclusive", summary, f"Small kernels, syncs and copies remain. {more}")


def _pace(past: Past) -> str:
    usual = f", against {duration(past.usual_s)} before" if past.usual_s else ""
    return f"The mean step is {duration(past.step_s)}{usual}."
