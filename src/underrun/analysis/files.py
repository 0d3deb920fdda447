"""Analyses the files and folders that a user names."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from underrun.analysis import ranks, timeline
from underrun.analysis.reader import read
from underrun.analysis.reader.source import Unreadable
from underrun.analysis.single import analyze_trace
from underrun.errors import UnderrunError
from underrun.records.analysis import Analysis, TraceAnalysis
from underrun.text import counted, printable

Progress = Callable[[int, int], None]
"""Is told the bytes read so far, and the bytes in all."""

_SUFFIXES = (".json", ".gz")
# TensorBoard's folders, and those of most trainers, have a subfolder for each run or recording.
_LEVELS = ("*", "*/*", "*/*/*")
# How `tensorboard_trace_handler` names each cycle of a worker's schedule.
_CYCLE = re.compile(r"(?P<worker>.+)\.\d{10,20}\.pt\.trace\.json(\.gz)?")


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
    kept = _latest_cycles(analyses) if any(map(os.path.isdir, paths)) else analyses
    analysis: Analysis = kept[0] if len(kept) == 1 else ranks.combine(kept)
    warnings = [f"Skipped a file: {refusal}" for refusal in refusals]
    if earlier := len(analyses) - len(kept):
        warnings.append(
            f"Only each worker's latest trace was used, and not {counted(earlier, 'earlier one')}. "
            "To analyse one of those, name its file."
        )
    return replace(analysis, warnings=(*analysis.warnings, *warnings))


def without_timelines(analysis: Analysis) -> Analysis:
    """The same, less what only a picture needs."""
    if isinstance(analysis, TraceAnalysis):
        return replace(analysis, timeline=None)
    return replace(analysis, ranks=tuple(replace(rank, timeline=None) for rank in analysis.ranks))


def _latest_cycles(analyses: Sequence[TraceAnalysis]) -> list[TraceAnalysis]:
    """One worker's traces are of different times, so they are not the ranks of a job."""
    latest: dict[object, TraceAnalysis] = {}
    for index, analysis in sorted(enumerate(analyses), key=lambda item: item[1].file):
        cycle = _CYCLE.fullmatch(analysis.file)
        latest[(cycle["worker"], analysis.rank) if cycle else index] = analysis
    return list(latest.values())


def _expand(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    try:
        os.listdir(path)  # `glob` would take a folder that it may not read for an empty one.
        levels = (sorted(filter(_may_be_trace, path.glob(level))) for level in _LEVELS)
        files = next(filter(None, levels), [])
    except OSError as error:
        message = f"{path} cannot be read: {error.strerror}. Check its permissions."
        raise UnderrunError(printable(message)) from error
    if not files:
        message = f"{path} holds no .json or .gz files. Name the folder that has the traces."
        raise UnderrunError(printable(message))
    if len(folders := {file.parent for file in files}) > 1:
        message = (
            f"{path} has .json or .gz files in {len(folders)} subfolders, such as {max(folders)}. "
            "Name one, or all those that hold the ranks of one recording."
        )
        raise UnderrunError(printable(message))
    return files


def _may_be_trace(file: Path) -> bool:
    return file.suffix in _SUFFIXES and os.path.isfile(file)
