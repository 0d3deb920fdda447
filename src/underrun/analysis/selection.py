"""Chooses, among the traces that a user gave, one for each rank of the job."""

import re
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from underrun.analysis.reader import Place
from underrun.errors import UnderrunError
from underrun.records.analysis import TraceAnalysis
from underrun.text import counted, printable

# How `tensorboard_trace_handler` names each cycle of a worker's schedule.
_CYCLE = re.compile(r"(?P<worker>.+)\.\d{10,20}\.pt\.trace\.json(\.\w+)?")
_MOST_NAMED = 3


@dataclass(frozen=True, eq=False)
class Candidate:
    place: Place
    analysis: TraceAnalysis


def one_for_each_rank(
    found: Sequence[Candidate], named: Collection[Path]
) -> tuple[list[TraceAnalysis], list[str]]:
    """The traces to use, and warnings of those left out. A mere copy needs none."""
    distinct = _last_of_each(sorted(found, key=_preference), _content)
    _refuse_several_runs(distinct)
    latest = _last_of_each(distinct, lambda candidate: _worker(candidate, named))
    kept = _last_of_each(latest, lambda c: c if c.analysis.rank is None else c.analysis.rank)
    warnings = []
    if earlier := len(distinct) - len(latest):
        warnings.append(
            f"Only each worker's latest trace was used, and not {counted(earlier, 'earlier one')}. "
            "To analyse one of those, name its file."
        )
    if left_out := sorted(set(latest) - set(kept), key=_preference):
        names = ", ".join(str(candidate.place) for candidate in left_out[:_MOST_NAMED])
        warnings.append(
            f"Each rank counts once, by its last whole trace, which leaves out "
            f"{counted(len(left_out), 'trace')}: {printable(names)}"
            f"{' and more' if left_out[_MOST_NAMED:] else ''}. Analyse each recording apart."
        )
    return [candidate.analysis for candidate in kept], warnings


def _last_of_each(
    candidates: Sequence[Candidate], key: Callable[[Candidate], Hashable]
) -> list[Candidate]:
    chosen = set({key(candidate): candidate for candidate in candidates}.values())
    return [candidate for candidate in candidates if candidate in chosen]


def _preference(candidate: Candidate) -> tuple[bool, str, int]:
    """Later is better. In names, `step10` comes after `step9`."""
    place = candidate.place
    name = re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(place.file / place.member))
    return not candidate.analysis.cut_short, name, place.number


def _content(candidate: Candidate) -> Hashable:
    """No two recordings agree in these, to the nanosecond."""
    analysis = candidate.analysis
    steps = tuple(step.duration_us for step in analysis.steps)
    return analysis.rank, analysis.events, tuple(analysis.breakdown_us.items()), steps


def _worker(candidate: Candidate, named: Collection[Path]) -> Hashable:
    """One worker's traces are of different times, so they are not the ranks of a job."""
    place = candidate.place
    cycle = _CYCLE.fullmatch(place.name)
    if cycle and (place.member.name or place.file not in named):
        return cycle["worker"], candidate.analysis.rank
    return candidate


def _refuse_several_runs(candidates: Sequence[Candidate]) -> None:
    """An archive's folders may be the nodes of one job, but not if they share a rank."""
    folders: dict[tuple[Path, int | None], PurePath] = {}
    for candidate in candidates:
        file, folder = candidate.place.file, candidate.place.member.parent
        if (other := folders.setdefault((file, candidate.analysis.rank), folder)) != folder:
            message = (
                f"{file} holds several recordings, such as in {other}/ and {folder}/. "
                "Unpack it, and name the folder of one."
            )
            raise UnderrunError(printable(message))
