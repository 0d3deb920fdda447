"""Finds the rank that a hung job waits for."""

from collections import Counter
from collections.abc import Sequence

from underrun.analysis.decide import JobDecision
from underrun.analysis.rules.base import found
from underrun.analysis.rules.hang import COLLECTIVE, MOST_NAMED
from underrun.records.analysis import TraceAnalysis
from underrun.records.captures import CapturedNode


def find(ranks: Sequence[TraceAnalysis], nodes: Sequence[CapturedNode]) -> JobDecision | None:
    """The decision's process is the most suspect one."""
    hung = [(rank, rank.history.hang) for rank in ranks if rank.history and rank.history.hang]
    moving = [rank for rank in ranks if rank.history and not rank.history.hang]
    # To wait for a rank that validates or saves is no hang.
    if not hung or (moving and all(hang.waits_for_peers for _, hang in hung)):
        return None
    places = [(hang.doing, rank.verdict.location) for rank, hang in hung]
    groups = Counter(places)
    suspicion = [
        (
            hang.silent,
            hang.stuck,
            -groups[place],
            not hang.waits_for_peers,
            hang.strayed,
            hang.doing == COLLECTIVE,
            -((rank.history and rank.history.step_count) or 0),
        )
        for (rank, hang), place in zip(hung, places, strict=True)
    ]
    index = suspicion.index(max(suspicion))
    (odd, hang), alike = hung[index], suspicion.count(suspicion[index])
    if alike < len(ranks):
        groups.subtract([places[index]])
    listed = [[count, *place] for place, count in (+groups).most_common(MOST_NAMED)]
    # A stopped rank may give nothing, and then all that are heard from merely wait.
    absent = max(max(rank.world_size or 0 for rank in ranks) - len(ranks), 0)
    missing = [node for node in nodes if node.note]
    if alike < len(ranks):
        main = found("odd_rank", cause="hang", rank=odd.rank, alike=alike, groups=listed)
    elif not (hang.stuck or hang.silent) and absent and [len(n.ranks) for n in missing] == [absent]:
        rank = missing[0].ranks[0] if absent == 1 else None
        main = found("absent", cause="hang", rank=rank, node=missing[0].name)
    else:
        main = found("all_alike", cause="hang", alike=alike, groups=listed, absent_ranks=absent)
    return JobDecision(main, odd, odd.verdict)
