"""Asks the DataLoader workers for their stacks and their memory. Runs on the agent's thread."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from operator import attrgetter
from random import Random
from typing import NamedTuple

from . import stacks
from .in_worker import JOB, MEMORY, STACK, WORKER
from .mailbox import Mailbox
from .recorder import LoaderTimes

ASKED_AT_ONCE = 4
"""Of a loader's workers, so that the cost does not grow with their number."""
MEMORY_PERIOD_S = 1.0
MEMORY_CPU_SHARE = 0.005
"""Reading a worker's memory walks its page tables. All readings get this much of a core."""
_MAX_ANSWERS = 64


class Sample(NamedTuple):
    at: float
    weight_s: float
    stack: stacks.Stack
    loader: int


class Workers:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=stacks.MAX_SAMPLES)
        self._stacks: dict[stacks.Stack, stacks.Stack] = {}
        self._copied_bytes: dict[int, int] = {}
        self._mailbox: Mailbox | None = None
        self._random = Random()
        self._memory_at, self._memory_turn = 0.0, 0

    def poll(self, loaders: list[LoaderTimes], now: float, waited_s: float) -> None:
        """Takes the answers so far. `waited_s` is the weight of a sample that waits for data."""
        if not (pids := _pids(loaders)):
            return
        try:
            mailbox = self._mailbox = self._mailbox or Mailbox(JOB)
            everyone = [pid for own in pids.values() for pid in own]
            self._collect(mailbox, everyone, now)
            for loader, own in pids.items() if waited_s else ():
                for pid in self._random.sample(own, min(len(own), ASKED_AT_ONCE)):
                    self._ask(mailbox, pid, STACK, now, waited_s, loader)
            if now >= self._memory_at:
                self._memory_turn += 1
                if self._ask(mailbox, everyone[self._memory_turn % len(everyone)], MEMORY):
                    self._memory_at = now + MEMORY_PERIOD_S
        except OSError:  # The job has closed the descriptor, or a stopped worker has filled it.
            self.close()

    def copied_bytes(self) -> int | None:
        """What the living workers have copied of the memory that they were forked with."""
        return sum(self._copied_bytes.values()) if self._copied_bytes else None

    def close(self) -> None:
        mailbox, self._mailbox = self._mailbox, None
        if mailbox:
            mailbox.close()

    def _ask(self, mailbox: Mailbox, pid: int, *question: object) -> bool:
        try:
            mailbox.send(WORKER, pid, question)
        except ConnectionRefusedError:  # It has ended, or is still starting.
            self._copied_bytes.pop(pid, None)
            return False
        return True

    def _collect(self, mailbox: Mailbox, pids: list[int], now: float) -> None:
        for _ in range(_MAX_ANSWERS):
            if (received := mailbox.receive()) is None:
                break
            pid, (kind, *answer) = received
            if kind == MEMORY:
                self._copied_bytes[pid], cost_s = answer
                self._memory_at = max(self._memory_at, now + cost_s / MEMORY_CPU_SHARE)
            elif kind == STACK:
                at, weight_s, loader, frames = answer
                if len(self._stacks) > stacks.MAX_SAMPLES:
                    self._stacks.clear()
                stack = tuple(map(tuple, frames))
                stack = self._stacks.setdefault(stack, stack)
                self.samples.append(Sample(at, weight_s, stack, loader))
        self._copied_bytes = {p: size for p, size in self._copied_bytes.items() if p in pids}


def _pids(loaders: list[LoaderTimes]) -> dict[int, list[int]]:
    """By loader. Until its first batch, a loader's workers are the children that no other has."""
    pids = {one.index: one.facts.get("worker_pids", []) for one in loaders}
    for loader in loaders:
        if loader.facts.get("starting") and loader.facts["workers"]:
            taken = {pid for index, own in pids.items() if index != loader.index for pid in own}
            pids[loader.index] = [pid for pid in _children() if pid not in taken]
    return {index: own for index, own in pids.items() if own}


def _children() -> list[int]:
    """In one call, so that this thread holds none of the job's Process objects."""
    with contextlib.suppress(KeyError, AttributeError, RuntimeError):
        children = vars(sys.modules["multiprocessing.process"])["_children"]
        return list(map(attrgetter("_popen.pid"), children))
    return []
