"""The analysis of a stored capture."""

from pathlib import Path

from underrun.analysis.files import analyze
from underrun.errors import UnderrunError
from underrun.records.analysis import Analysis, TraceAnalysis
from underrun.records.captures import Capture, Verdict


def analyze_capture(capture: Capture, directory: Path) -> Analysis:
    traces = [directory / p.files["trace"] for p in capture.processes if "trace" in p.files]
    if not traces:
        verdict = Verdict("inconclusive", "The capture holds only stacks.", "Capture again.")
        return TraceAnalysis(verdict, (), 0.0, {}, None)
    analysis = analyze(traces)
    ranks = (analysis,) if isinstance(analysis, TraceAnalysis) else analysis.ranks
    if not any(rank.step_count for rank in ranks):
        raise UnderrunError("the trace holds no whole step")
    return analysis
