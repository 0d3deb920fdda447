"""The process's one agent: what it counts as a step, and what it does at fork and exit."""

from __future__ import annotations

import atexit
import contextlib
import numbers
import os
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import imports
from .link import Link
from .recorder import Recorder, nobody

if TYPE_CHECKING:
    from .hooks import Hooks
    from .tracer import Tracer

_MAX_OPTIMIZERS = 10_000


class _Explicit:
    """Stands for `underrun.step` among the optimizers."""


class Agent:
    def __init__(self) -> None:
        self.hooks: Hooks | None = None
        self.tracer: Tracer | None = None
        self.graph_takes_the_step: Callable[[], bool] | None = None
        """Whether a step is only being captured into a CUDA graph, and not run."""
        self._inherited: list[object] = []
        self._reset()

    def _reset(self) -> None:
        self.recorder = Recorder()
        self.identity: dict[str, Any] = {}
        """`rank` and `world_size`, once they are known."""
        self.usage: dict[str, Any] = {}
        self.chores_due = True
        self.only_to_time: Callable[[], object] = nobody
        """Refers to the counted optimizer, while its steps call for nothing but timing."""
        self._link: Link | None = None
        self._counted: int | None = None
        self._uncounted: set[int] = set()
        if self.tracer is not None:
            self.tracer = type(self.tracer)(self.recorder, self.identity)

    def attach_to_torch(self, late: bool) -> None:
        from .hooks import Hooks
        from .tracer import Tracer

        self.tracer = Tracer(self.recorder, self.identity)
        self.hooks = Hooks(self)
        try:
            self.hooks.install(late)
        except Exception:
            self.tracer.guards.attached = False
            raise

    def connect(self) -> None:
        if self._link is None:
            self._link = Link(self)
            with contextlib.suppress(RuntimeError):  # The job is at its limit of threads.
                self._link.start()

    def wake(self) -> None:
        """Has the next step look for work. Call it after that work has been set out."""
        self.only_to_time = nobody

    def stepped(self, source: object) -> None:
        """Counts one optimizer: the first, until another steps twice without it."""
        self.only_to_time = nobody
        if self.graph_takes_the_step is not None and self.graph_takes_the_step():
            return
        optimizer = id(source)
        if optimizer != self._counted:
            if self._counted == id(_Explicit):
                return
            new = optimizer not in self._uncounted and len(self._uncounted) < _MAX_OPTIMIZERS
            if self._counted is not None and new:
                self._uncounted.add(optimizer)
                return
            self._counted = optimizer
        if self._uncounted:
            self._uncounted.clear()
        self.recorder.adopt_this_thread()
        self.recorder.end_step()
        # Set before the checks below, so that no `wake` can slip between.
        self.only_to_time = weakref.ref(source) if self.graph_takes_the_step is None else nobody
        if self.chores_due:
            self.do_chores()
        tracer = self.tracer
        if tracer is not None and tracer.script is not None:
            self.only_to_time = nobody
            tracer.at_step()

    def step(self, samples: object) -> None:
        if type(samples) is int or isinstance(samples, numbers.Integral):
            self.recorder.samples = (self.recorder.samples or 0) + max(int(samples), 0)
        elif samples is not None and not imports.failures:
            # Raising would end the job, and reading a tensor would wait for the GPU.
            imports.failures.append(f"samples must be an int, not a {type(samples).__name__}")
            print(f"underrun.step: {imports.failures[0]}; it is ignored", file=sys.stderr)
        self._counted = id(_Explicit)
        self.stepped(_Explicit)

    def do_chores(self) -> None:
        """What only the training thread may do. The link's thread asks for it once a second."""
        self.chores_due = False
        self.connect()
        if self.tracer is not None:
            from . import cuda

            self.tracer.guards.review()
            with contextlib.suppress(RuntimeError, LookupError):  # Other allocators keep no stats.
                self.usage = cuda.usage()

    def before_fork(self) -> None:
        if self.tracer is not None:
            self.tracer.interrupt("the job forked")

    def in_forked_child(self) -> None:
        if self._link is not None:
            self._link.disconnect()
        if self.hooks is not None:
            self.hooks.in_forked_child()
        self._inherited.append(self.tracer)  # Freeing it would run the parent's clean-up here.
        self._reset()

    def at_exit(self) -> None:
        if self.tracer is not None:
            self.tracer.stand_down("the job exited")
        if self._link is not None:
            self._link.finish()


_agent: Agent | None = None


def attach(late: bool = True) -> Agent:
    """`late` says that torch, if it is imported, may already have been used."""
    global _agent
    if _agent is None:
        agent = _agent = Agent()
        late = late and "torch" in sys.modules
        atexit.register(agent.at_exit)
        os.register_at_fork(before=agent.before_fork, after_in_child=agent.in_forked_child)
        imports.when_imported("torch", lambda _: agent.attach_to_torch(late))
    return _agent


def step(samples: object) -> None:
    (_agent or attach()).step(samples)
