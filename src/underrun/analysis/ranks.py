"""Combines the records of a job's ranks into one verdict. It reads no trace and no clock."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from underrun.analysis import straggler, verdict
from underrun.analysis.history import job as histories
from underrun.analysis.straggler import Straggler
from underrun.analysis.wording import others_wait, percent, rank_name, sentences, took
from underrun.records.analysis import JobAnalysis, Part, TraceAnalysis
from underrun.records.captures import CapturedNode, Verdict
from underrun.records.cluster import describe
from underrun.text import counted

K = TypeVar("K")

MAX_TIMELINES = 8


def combine(analyses: Sequence[TraceAnalysis], nodes: Sequence[CapturedNode] = ()) -> JobAnalysis:
    """One analysis of the job. The ranks may come from any nodes, with or without timelines."""
    ranks = sorted(analyses, key=lambda a: (a.rank is None, a.rank or 0, a.file))
    # A captured process may have given only its history.
    traced = [a for a in ranks if a.breakdown_us or not a.history] or ranks
    steps = len(straggler.common_steps(traced)[0])
    late = straggler.find(traced)
    accounts = [_account(analysis, late) for analysis in traced]
    waiting = [
        account
        for account, a in zip(accounts, traced, strict=True)
        if not late or a is not late.analysis
    ]
    culprit = late if late and verdict.main_cause(mean(waiting)) == "straggler" else None
    steadily_late_us = culprit.lag.late_us if culprit and culprit.steady else None
    if remembered := histories.judge(ranks, steadily_late_us):
        judged = remembered
    elif culprit:
        judged = _straggler_verdict(culprit, len(traced), steps)
    else:
        judged = _shared_verdict(traced, accounts, late)
    drawn = sorted(ranks, key=lambda a: not (late and a is late.analysis))[:MAX_TIMELINES]
    job = JobAnalysis(
        histories.with_remarks(judged, ranks),
        tuple(a if any(a is d for d in drawn) else replace(a, timeline=None) for a in ranks),
        tuple(_warnings(ranks, steps)),
        dict(sorted(mean(accounts).items(), key=lambda item: (item[0] != "compute", -item[1]))),
        steps,
        tuple(straggler.lags(traced)),
        remembered is not None,
    )
    return replace(job, verdict=_place(_blame_the_absent(job, nodes), nodes))


def mean(tables: Iterable[Mapping[K, float]]) -> dict[K, float]:
    """The mean for each key, where a table that lacks the key counts as 0."""
    rows = list(tables)
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: round(sum(row.get(key, 0) for row in rows) / len(rows), 3) for key in keys}


def _account(analysis: TraceAnalysis, late: Straggler | None) -> dict[Part, float]:
    """A rank's breakdown, with its wait for the straggler told apart from communication."""
    account = dict(analysis.breakdown_us)
    if late and analysis is not late.analysis and "communication" in account:
        account["straggler"] = min(late.lag.late_us * analysis.step_count, account["communication"])
        account["communication"] -= account["straggler"]
    return account


def _straggler_verdict(late: Straggler, ranks: int, steps: int) -> Verdict:
    lag = late.lag
    own = next((f for f in late.analysis.findings if f.cause == late.part), None)
    others = others_wait(ranks - 1)
    summary = sentences(
        f"Rank {lag.rank} is late in {late.late_steps} of {counted(steps, 'step')}, and {others} "
        f"for it in collectives: {took(lag.late_us)} of a {took(lag.step_us)} step.",
        f"Its own cause is {late.part}, which takes {took(late.excess_us)} a step more than on "
        "the others.",
        f"On rank {lag.rank}: {own.summary}" if own else None,
        verdict.basis(late.analysis),
    )
    slow_compute = (
        "Check whether it gets larger batches or longer sequences than the others, and balance "
        "them. If it does not, check its device for throttling or for another process."
    )
    return Verdict(
        "straggler",
        summary,
        f"Fix rank {lag.rank}, not the network. {own.advice if own else slow_compute}",
        lag.rank,
        own.location if own else None,
    )


def _shared_verdict(
    ranks: Sequence[TraceAnalysis], accounts: Sequence[Mapping[Part, float]], late: Straggler | None
) -> Verdict:
    """The job's main cause, in the words of the rank that has most of it."""
    sound = [analysis for analysis in ranks if analysis.verdict.cause != "inconclusive"]
    if len(sound) * 2 < len(ranks):
        worst = next(analysis for analysis in ranks if analysis.verdict.cause == "inconclusive")
        count = f"{len(ranks) - len(sound)} of {counted(len(ranks), 'rank')}"
        lead = f"The evidence is too thin on {count}. On {rank_name(worst)}:"
        return replace(worst.verdict, summary=f"{lead} {worst.verdict.summary}")
    cause = verdict.main_cause(mean(analysis.breakdown_us for analysis in sound))
    part: Part = "compute" if cause == "healthy" else cause
    worst = max(sound, key=lambda analysis: _share(analysis.breakdown_us, part))
    own = [_share(account, part) for account in accounts if account] or [0.0]
    finding = next((f for f in worst.findings if f.cause == cause), None)
    example = verdict.from_finding(finding, worst.findings) if finding else worst.verdict
    summary = sentences(
        f"Across {counted(len(ranks), 'rank')}, {part} takes "
        f"{percent(_share(mean(accounts), part))} of the time "
        f"({percent(min(own))} to {percent(max(own))}).",
        f"Rank {late.lag.rank} is also {took(late.lag.late_us)} late a step." if late else None,
        f"On {rank_name(worst)}: {example.summary}",
        verdict.basis(worst) if finding else None,
    )
    return Verdict(cause, summary, example.advice, location=example.location)


def _share(account: Mapping[Part, float], part: Part) -> float:
    return account.get(part, 0) / (sum(account.values()) or 1)


def _warnings(ranks: Sequence[TraceAnalysis], steps: int) -> list[str]:
    numbers = {analysis.rank for analysis in ranks} - {None}
    if len(numbers) < len(ranks):
        return ["The traces are not each of a different rank, so no straggler was looked for."]
    warnings = []
    if not steps and len(ranks) > 1 and not all(analysis.history for analysis in ranks):
        warnings.append("The ranks have no step in common, so no straggler was looked for.")
    if (world := max(analysis.world_size or 0 for analysis in ranks)) > len(ranks):
        warnings.append(
            f"Only {len(ranks)} of {world} ranks are here: another may be the late one."
        )
    return warnings


def _blame_the_absent(analysis: JobAnalysis, nodes: Sequence[CapturedNode]) -> Verdict:
    """A stopped rank may give nothing, and then all that are heard from merely wait."""
    verdict, missing = analysis.verdict, [node for node in nodes if node.note]
    hangs = [rank.history and rank.history.hang for rank in analysis.ranks]
    all_wait = all(hang and not (hang.stuck or hang.silent) for hang in hangs)
    if verdict.cause != "hang" or verdict.rank is not None or not all_wait or len(missing) != 1:
        return verdict
    (node,) = missing
    absent = max(rank.world_size or 0 for rank in analysis.ranks) - len(analysis.ranks)
    if not node.ranks or len(node.ranks) != absent:
        return verdict
    rank = node.ranks[0] if absent == 1 else None
    who = f"the ranks on {node.name}" if rank is None else f"rank {rank}"
    return Verdict(
        "hang",
        f"The job seems to wait for {who}, which gave nothing. On the others: {verdict.summary}",
        f"Look at {who} first: `underrun status` on {node.name} shows a process that is silent. "
        "Resume one that is stopped with `kill -CONT`.",
        rank,
        node=node.name,
    )


def _place(verdict: Verdict, nodes: Sequence[CapturedNode]) -> Verdict:
    """Says where the rank that it names runs, and which nodes it has not heard from."""
    sentences = [verdict.summary]
    if home := next((node for node in nodes if verdict.rank in node.ranks), None):
        sentences.append(f"Rank {verdict.rank} runs on {home.name}.")
    if missing := [node for node in nodes if node.note]:
        sentences.append(f"This leaves out {counted(len(missing), 'node')}: {describe(missing)}.")
    return replace(verdict, summary=" ".join(sentences), node=home.name if home else verdict.node)
