"""Chooses what the page draws, so that its size does not grow with the steps or the ranks."""

import math

import msgspec
from markupsafe import Markup

from underrun.records.analysis import Analysis, JobAnalysis, Part, Timeline, TraceAnalysis
from underrun.records.causes import about
from underrun.report import digest, wording

DETAILED_RANKS = 8
TABLE_ROWS = 12
"""With more steps or ranks than this, a chart shows them all and the table the notable ones."""
PROCESS_ROWS = 64
STACK_GROUPS = 48
CHART_COLUMNS = 256
"""About three pixels each."""
NAME_LIMIT = 300
"""Names of C++ kernels run to thousands of characters."""


def detailed_ranks(analysis: Analysis) -> list[digest.Rank]:
    """Those that get a panel. One is visible at a time, beginning with the first."""
    verdict = analysis.verdict
    ranks = sorted(digest.ranks(analysis), key=lambda rank: digest.interest(rank, verdict))
    ranks.sort(key=lambda rank: (rank.number != verdict.rank, rank.trace.timeline is None))
    return ranks[:DETAILED_RANKS]


def rank_columns(job: JobAnalysis) -> list[digest.Rank]:
    """Every rank, or the most notable of each group of neighbours when there are too many."""
    ranks = digest.ranks(job)
    size = math.ceil(len(ranks) / CHART_COLUMNS)
    return [
        min(ranks[start : start + size], key=lambda rank: digest.interest(rank, job.verdict))
        for start in range(0, len(ranks), size)
    ]


def legend(trace: TraceAnalysis, timeline: Timeline) -> list[Part]:
    """The colours on the timeline, largest first. An event can be coloured yet cost nothing."""
    parts = {label.part for label in timeline.labels if label.part}
    return sorted(parts, key=lambda p: (p != "compute", -trace.breakdown_us.get(p, 0), p))


def timeline_json(trace: TraceAnalysis, timeline: Timeline) -> Markup:
    """What `timeline.js` draws, safe inside a script element."""
    data = {
        "window_us": trace.traced_us,
        "meanings": {part: about(part).meaning for part in legend(trace, timeline)},
        "steps": [(step.number, step.start_us, step.duration_us) for step in trace.steps],
        "labels": [
            (wording.clipped(wording.short_name(label.name), NAME_LIMIT), label.part)
            for label in timeline.labels
        ],
        "lanes": [
            msgspec.structs.replace(lane, name=wording.clipped(lane.name, NAME_LIMIT))
            for lane in timeline.lanes
        ],
    }
    return Markup(msgspec.json.encode(data).decode().replace("<", "\\u003c"))
