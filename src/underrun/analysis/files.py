"""Analyses the files and folders that a user names."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from underrun.analysis import ranks, timeline
from underrun.analysis.reader import read
from underrun.analysis.reader.source import Unreadable
from underrun.analysis.single import analyze_trace
from underrun.errors import UnderrunError
from underrun.records.analysis import Analysis, TraceAnalysis
from underrun.text import printable

Progress = Callable[[int, int], None]
"""Is told the bytes read so far, and the bytes in all."""

_SUFFIXES = (".json", ".gz")


def analyze(paths: Sequence[Path], progress: Progress | None = None) -> Analysis:
    """The analysis of one trace, or of several as the ranks of a job.

    Raises `UnderrunError` for a path that is not a trace. Within a folder, such files are skipped.
    """
    files = list({os.path.realpath(f): f for path in paths for f in _expand(path)}.values())
    total = sum(os.path.getsize(file) for file in files if os.path.isfile(file))
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(done, total)

    max_spans = timeline.MAX_SPANS // min(len(files) or 1, ranks.MAX_TIMELINES)
    analyses: list[TraceAnalysis] = []
    refusals = []
    for file in files:
        try:
            analyses.append(analyze_trace(read(file, advance), file.name, max_spans))
        except Unreadable as error:
            if file in paths:
                raise UnderrunError(printable(f"{file} {error}")) from error
            refusals.append(printable(f"{file.name} {error}"))
    if not analyses:
        raise UnderrunError(
            refusals[0] if refusals else "No trace was given. Name a file or folder."
        )
    analysis: Analysis = analyses[0] if len(analyses) == 1 else ranks.combine(analyses)
    skipped = (f"Skipped a file: {refusal}" for refusal in refusals)
    return replace(analysis, warnings=(*analysis.warnings, *skipped))


def without_timelines(analysis: Analysis) -> Analysis:
    """The same, less what only a picture needs."""
    if isinstance(analysis, TraceAnalysis):
        return replace(analysis, timeline=None)
    return replace(analysis, ranks=tuple(replace(rank, timeline=None) for rank in analysis.ranks))


def _expand(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    try:
        files = [file for file in path.iterdir() if file.suffix in _SUFFIXES and file.is_file()]
    except OSError as error:
        message = f"{path} cannot be read: {error.strerror}. Check its permissions."
        raise UnderrunError(printable(message)) from error
    if not files:
        message = f"{path} holds no .json or .gz files. Name the folder that has the traces."
        raise UnderrunError(printable(message))
    return sorted(files)
