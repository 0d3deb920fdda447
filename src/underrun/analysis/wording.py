"""How verdicts put numbers and names into sentences."""

from underrun.records.analysis import TraceAnalysis
from underrun.text import duration

_MAX_QUOTED = 70


def took(microseconds: float) -> str:
    return duration(microseconds / 1e6)


def percent(ratio: float) -> str:
    return f"{ratio:.0%}" if ratio >= 0.0095 or ratio == 0 else f"{ratio:.1%}"


def quoted(name: str) -> str:
    return f"`{name if len(name) <= _MAX_QUOTED else name[: _MAX_QUOTED - 1] + '…'}`"


def sentences(*parts: str | None) -> str:
    return " ".join(part for part in parts if part)


def rank_name(analysis: TraceAnalysis) -> str:
    return (analysis.file or "one process") if analysis.rank is None else f"rank {analysis.rank}"


def others_wait(others: int) -> str:
    return "the other rank waits" if others == 1 else f"the other {others} ranks wait"
