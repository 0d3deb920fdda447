"""Splits a job's processes into trials, each of which gets a verdict of its own.

A trial is the ranks of one process group, or one process that is in none, as in a sweep.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from underrun.monitor.process import AgentProcess

T = TypeVar("T")


class Identity(NamedTuple):
    rank: int | None
    """Until there is a process group it is only the variable `RANK`."""
    world_size: int | None
    steps: int
    rendezvous: object

    @classmethod
    def of(cls, process: AgentProcess) -> "Identity":
        report = process.report
        return cls(report.rank, report.world_size, report.progress.steps, process.rendezvous)

    @property
    def rank_in_group(self) -> int | None:
        """One that has made no step may still be waiting to join its group."""
        return None if self.world_size is None and self.steps else self.rank

    @property
    def has_peers(self) -> bool:
        return self.rank_in_group is not None and self.world_size != 1


def split(processes: Iterable[T], identify: Callable[[T], Identity]) -> list[list[T]]:
    known = [(process, identify(process)) for process in processes]
    ranks = [who.rank for _, who in known if who.has_peers]
    # A process may set its rendezvous after it has registered, so that alone parts no ranks.
    several_groups = len(set(ranks)) < len(ranks)
    found: dict[object, list[T]] = {}
    for index, (process, who) in enumerate(known):
        key = (who.rendezvous if several_groups else "ranks") if who.has_peers else index
        found.setdefault(key, []).append(process)
    return list(found.values())


def at_work(processes: Iterable[T], identify: Callable[[T], Identity]) -> list[list[T]]:
    """Without launchers and others that merely imported torch, where any trial stands out."""
    found = split(processes, identify)
    working = [t for t in found if any(who.steps or who.has_peers for who in map(identify, t))]
    return working or found
