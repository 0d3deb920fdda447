"""The analysis of a stored capture: each process's trace, judged together with its history."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from underrun import stored
from underrun.analysis import ranks
from underrun.analysis.attribution.history import COLUMNS
from underrun.analysis.decide import job
from underrun.analysis.evidence import files
from underrun.analysis.evidence.history import RecordingView
from underrun.analysis.figures import timeline
from underrun.analysis.process import NO_TRACE, judge, measure
from underrun.analysis.reader import read
from underrun.analysis.reader.source import Unreadable
from underrun.errors import UnderrunError
from underrun.records.analysis import Analysis, TraceAnalysis
from underrun.records.captures import CONTEXT_FILE, Capture, CapturedProcess
from underrun.records.findings import Finding
from underrun.records.recording import NodeContext, Recording
from underrun.text import printable

ASKED_WINDOWS_S = (15.0, 120.0, 600.0)
"""No trigger says how far back to look. The one in which a stall stands out most is used."""


def analyze_capture(capture: Capture, directory: Path) -> Analysis:
    """Raises `UnderrunError` unless some process gave a trace with a whole step, or stacks."""
    path, warnings = directory / CONTEXT_FILE, []
    try:
        context = stored.decode(path.name, path, NodeContext, files.MAX_BYTES)
    except UnderrunError as error:
        context = NodeContext()
        warnings.append(f"The daemon's samples were left out: {error}.")
    analyses = [_analyze(capture, p, directory, context) for p in capture.processes]
    if not any(a.step_count or (a.history and a.history.threads) for a in analyses):
        flaws = dict.fromkeys(warning for a in analyses for warning in a.warnings)
        raise UnderrunError(" ".join(("it holds no whole step and no stacks.", *flaws)))
    useful = [a for a in analyses if a.step_count or a.history]
    for analysis, process in zip(analyses, capture.processes, strict=True):
        if not (analysis.step_count or analysis.history):
            why = " ".join(analysis.warnings) or printable(f"{process.note or 'it gave nothing'}.")
            warnings.append(f"Process {process.pid} was left out: {why}")
    result: Analysis
    if len(useful) == 1:
        result = useful[0]
    elif job.are_side_by_side(useful):
        result = ranks.foremost_trial(useful)
    else:
        result = ranks.combine(useful)
    return replace(result, warnings=(*result.warnings, *warnings))


def _analyze(
    capture: Capture, process: CapturedProcess, directory: Path, context: NodeContext
) -> TraceAnalysis:
    trace, recording, warnings = NO_TRACE, None, []
    flaws: list[Finding] = []
    try:
        if "trace" in process.files:
            trace, flaws = _measure(directory / process.files["trace"], len(capture.processes))
    except UnderrunError as error:
        warnings.append(printable(f"{process.files['trace']} {error}"))
    try:
        if "recording" in process.files:
            recording = files.read_recording(directory / process.files["recording"])
    except UnderrunError as error:
        warnings.append(f"{error}.")
    if recording is None and (trace.step_count or process.pid in context.silent):
        # The daemon's samples remain.
        recording = Recording(capture.created_at, now_s=0.0, frames=(), stacks=(), threads=())
    trace = replace(trace, warnings=(*trace.warnings, *warnings))
    if recording is None:
        return trace
    rank = trace.rank if process.rank is None else process.rank
    trace = replace(trace, rank=rank, world_size=recording.world_size or trace.world_size)
    view = partial(RecordingView, capture, process, recording, context)
    windows = []
    for span_s in (context.window_s,) if context.window_s else ASKED_WINDOWS_S:
        windows.append(view(span_s, COLUMNS, trace.step_count))
        if windows[-1].skipped_steps:  # A stall may show only in them, if the slowdown is noise.
            windows.append(view(span_s, COLUMNS, trace.step_count, from_onset=False))
    return judge(trace, flaws, windows)


def _measure(path: Path, processes: int) -> tuple[TraceAnalysis, list[Finding]]:
    name, contents = path.name, read(path)
    _, first = next(contents)
    if isinstance(first, Unreadable):
        raise first
    trace, flaws = measure(first, name, timeline.MAX_SPANS // min(processes, ranks.MAX_TIMELINES))
    del first
    if next(contents, None):  # An agent sends one trace.
        more = printable(f"{name} has more data after its trace, which was left out.")
        trace = replace(trace, warnings=(*trace.warnings, more))
    if not trace.step_count:
        raise UnderrunError("holds no whole step.")
    return trace, flaws
