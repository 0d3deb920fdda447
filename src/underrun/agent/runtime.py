"""Creates the agent and attaches it to torch. Older installed copies call `attach` and `step`."""

from __future__ import annotations

import atexit
import os
import sys
from functools import partial

from ..protocol import EXIT_DIRECTORY
from . import switching, thread
from .core import Agent
from .failures import guarded
from .imports import when_imported

_agent: Agent | None = None


def attach(late: bool = True) -> Agent:
    """`late` says that torch, if it is imported, may already have been used."""
    global _agent
    if _agent is None:
        agent = _agent = Agent()
        late = late and "torch" in sys.modules
        thread.install()
        switching.install()
        atexit.register(guarded, agent.at_exit)
        os.register_at_fork(
            before=partial(guarded, agent.before_fork),
            after_in_child=partial(guarded, agent.in_forked_child),
        )

        def attach_to_torch(_torch: object) -> None:
            _install_hooks(agent, late)

        when_imported("torch", attach_to_torch)
    return _agent


def step(samples: object) -> None:
    guarded((_agent or attach()).step, samples)


def _install_hooks(agent: Agent, late: bool) -> None:
    from . import dataloader_hooks, dynamo, phase_hooks, safety_hooks, step_hooks
    from .tracer import Tracer

    tracer = agent.start_tracer(Tracer)
    dynamo.hide_agent()
    for hooks in (step_hooks, dataloader_hooks, phase_hooks, safety_hooks):
        hooks.install(agent)
    if late:
        safety_hooks.catch_up(tracer.guards)
    tracer.guards.attached = True
    if EXIT_DIRECTORY in os.environ:  # `underrun profile` judges the job's start too.
        agent.start_sampling()
