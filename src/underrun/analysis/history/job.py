"""The verdict that the histories of a job's ranks support, from the ranks' records alone."""

from collections import Counter
from collections.abc import Sequence
from statistics import median_low

from msgspec.structs import replace

from underrun.analysis.history import gpus, hang
from underrun.analysis.verdict import MAIN_SHARE
from underrun.analysis.wording import others_wait, rank_name, sentences, took
from underrun.records.analysis import TraceAnalysis
from underrun.records.captures import Verdict
from underrun.records.causes import Cause
from underrun.records.history import History, Stall
from underrun.text import counted

# A stall that strikes any rank at random falls unevenly in a window, but rarely by this much.
_OVER_THE_OTHERS = 2
_NO_FAULT = ("healthy", "inconclusive")


def judge(ranks: Sequence[TraceAnalysis], late_us: float | None) -> Verdict | None:
    """`None` leaves it to the traces. `late_us` is a step's wait for a steady straggler in them."""
    if verdict := hang.judge(ranks) or _growth(ranks) or _straggler(ranks):
        return verdict
    shared = _shared(ranks)
    if shared and late_us and late_us > median_low(_lost_us(r, shared.cause) for r in ranks):
        return None
    return shared


def with_remarks(verdict: Verdict, ranks: Sequence[TraceAnalysis]) -> Verdict:
    remarks = [
        replace(remark, summary=f"On {rank_name(rank)}: {remark.summary}")
        for rank in sorted(ranks, key=lambda rank: rank.rank != verdict.rank)
        for remark in (rank.history.remarks if rank.history else ())
    ]
    return verdict if verdict.cause in ("hang", "memory_growth") else gpus.add(verdict, remarks)


def _growth(ranks: Sequence[TraceAnalysis]) -> Verdict | None:
    rank = next((rank for rank in ranks if rank.verdict.cause == "memory_growth"), None)
    return replace(rank.verdict, rank=rank.rank) if rank else None


def _straggler(ranks: Sequence[TraceAnalysis]) -> Verdict | None:
    """Ranks keep in step, so time that one alone loses is time that the others wait."""
    peers = [
        (rank, rank.history)
        for rank in ranks
        if rank.history and rank.history.window_steps and (rank.world_size or 1) > 1
    ]
    if len(peers) < 2:
        return None
    lost = [{_key(stall): stall.ratio * h.step_us for stall in h.stalls} for _, h in peers]
    # The lower median, since a straggler is among those counted.
    typical = {key: median_low(row.get(key, 0) for row in lost) for key in set().union(*lost)}
    late = []
    for rank, history in peers:
        for stall in history.stalls[:1]:
            shared_us = typical[_key(stall)]
            excess_us = stall.ratio * history.step_us - shared_us
            if excess_us >= max(MAIN_SHARE * history.step_us, _OVER_THE_OTHERS * shared_us):
                late.append((excess_us, rank, history, stall))
    # A rank that waits on a collective's handle looks like host code, unlike a timed stall.
    late = [entry for entry in late if entry[3].cause != "host"] or late
    if not late or 2 * len(late) > len(peers):
        return None
    excess_us, rank, history, stall = max(late, key=lambda entry: entry[0])
    return _late(rank, history, stall, excess_us, len(peers) - 1)


def _key(stall: Stall) -> tuple[str, str]:
    """Host code counts as the same when it is the same function."""
    function = (stall.location or "").rpartition(" in ")[2]
    return stall.cause, function if stall.cause == "host" else ""


def _late(
    rank: TraceAnalysis, history: History, stall: Stall, excess_us: float, others: int
) -> Verdict:
    waiting = others_wait(others)
    summary = sentences(
        f"Rank {rank.rank} is late, and {waiting} for it: {took(excess_us)} of a "
        f"{took(history.step_us)} step, over {counted(history.window_steps, 'step')}.",
        f"Its own cause is {stall.cause}.",
        f"On rank {rank.rank}: {stall.summary}",
    )
    advice = f"Fix rank {rank.rank}, not the network. {stall.advice}"
    return Verdict("straggler", summary, advice, rank.rank, stall.location)


def _shared(ranks: Sequence[TraceAnalysis]) -> Verdict | None:
    """The commonest cause among the histories, unless ranks with traces outnumber it."""
    decided = [r for r in ranks if r.history and r.history.decides and not r.history.hang]
    if not decided:
        return None
    counts = Counter(rank.verdict.cause for rank in decided)
    cause = max(counts, key=lambda cause: (cause not in _NO_FAULT, counts[cause]))
    count = counts[cause]
    # Processes that do not keep in step are well or ill each by itself.
    in_step = cause in _NO_FAULT or any((rank.world_size or 1) > 1 for rank in ranks)
    if in_step and 2 * count <= len(ranks) and any(rank.step_count for rank in ranks):
        return None
    worst = max((rank for rank in decided if rank.verdict.cause == cause), key=_main_ratio)
    lead = f"The verdict is {cause} on {count} of {counted(len(ranks), 'rank')}."
    return replace(worst.verdict, summary=f"{lead} On {rank_name(worst)}: {worst.verdict.summary}")


def _lost_us(rank: TraceAnalysis, cause: Cause) -> float:
    """In a step."""
    if (history := rank.history) is None:
        return 0.0
    return history.step_us * sum(stall.ratio for stall in history.stalls if stall.cause == cause)


def _main_ratio(rank: TraceAnalysis) -> float:
    return rank.history.stalls[0].ratio if rank.history and rank.history.stalls else 0.0
