"""Ranks findings and picks the verdict, for one process, for ranks and for nodes.

It reads no sentence, and its decisions are data. `wording` turns them into a `Verdict`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from underrun.records.analysis import TraceAnalysis
from underrun.records.captures import Verdict
from underrun.records.findings import Finding


@dataclass(frozen=True)
class JobDecision:
    """A job's verdict, as data."""

    main: Finding
    """What the ranks show side by side. Its `rank` and `node` are those to blame."""
    process: TraceAnalysis
    example: Finding | Verdict | None
    """What that process found, which stands for the job."""
    by_history: bool = True
    remarks: Sequence[tuple[TraceAnalysis, Finding]] = ()
