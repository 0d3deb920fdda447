"""Where the agent learns of steps, from optimizers, graphs and models, and of its rank."""

from __future__ import annotations

import sys
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from . import cuda, dynamo, facts, kineto, model_calls
from .core import Agent
from .failures import guarded
from .imports import when_imported
from .patching import After, observe

_ALIKE_CALLS = 3
_MAX_PIECES = 256
"""So that a job with no autograd, which replaces its parameters, goes on being counted."""
_HOOK_KEY = -1
"""torch numbers hooks from 0. Taking a number would shift those of the job's own."""


def install(agent: Agent) -> None:
    graphs = _CudaGraphs(agent)
    observe(torch.cuda.CUDAGraph, "capture_begin", graphs.capturing)
    observe(torch.cuda.CUDAGraph, "replay", graphs.replaying)
    _watch_optimizers(agent, graphs)
    model_calls.install(agent)
    when_imported("torch.distributed.distributed_c10d", partial(_watch_process_group, agent))
    torch.cuda._lazy_call(agent.connect)


def _watch_optimizers(agent: Agent, graphs: _CudaGraphs) -> None:
    compiling, stepped = [""], _OptimizerCalls(agent, graphs).ended

    def note_compilation(code: CodeType, *_: object) -> None:
        compiling[0] = f"{code.co_filename}:{code.co_name}"

    def is_after_a_graph_break() -> bool:
        """Whether dynamo has only the end of the optimizer's `step` wrapper left to compile."""
        return "optim/optimizer.py:torch_dynamo_resume_in_wrapper" in compiling[0]

    def after_step(optimizer: object, _args: object, _kwargs: object) -> None:
        if not is_dynamo_compiling():
            guarded(stepped, optimizer)
        elif is_after_a_graph_break():
            # torch's own optimizers break the graph just before here, so a second break changes
            # no graph, and makes this hook run. A step that is compiled whole is left so.
            torch._dynamo.graph_break()

    vars(is_after_a_graph_break)["_dynamo_marked_constant"] = True  # It is called, not traced.
    when_imported(dynamo.COMPILER, partial(observe, name="_compile", before=note_compilation))
    vars(sys.modules["torch.optim.optimizer"])["_global_optimizer_post_hooks"][_HOOK_KEY] = (
        after_step
    )


class _OptimizerCalls:
    """Tells which calls end a step. ZeRO makes several in one, each with other parameters."""

    def __init__(self, agent: Agent, graphs: _CudaGraphs) -> None:
        self._agent, self._graphs = agent, graphs
        self._optimizer = self._first = 0
        """The ids of the optimizer and of its first parameter, at the step's first call."""
        self._nodes = self._nodes_in_a_step = self._pieces = self._alike = self._usual = 0

    def ended(self, optimizer: object) -> None:
        if self._graphs.latest is not None and self._graphs.takes_the_step():
            return
        source = id(optimizer)
        # The usual job updates the same parameters in every call, and is checked once a second.
        is_usual = source == self._usual and not self._agent.periodic_work_due
        if is_usual or self._ends_a_step(optimizer):
            self._agent.stepped(source)

    def _ends_a_step(self, optimizer: object) -> bool:
        self._agent.stop_counting_calls()
        guarded(facts.note_optimizer, optimizer)
        first = 0
        for group in vars(optimizer).get("param_groups", ()):
            if type(parameters := group.get("params")) is list and parameters:
                first = id(parameters[0])
                break
        self._alike = self._alike + 1 if first == self._first else 0
        if self._alike > _ALIKE_CALLS:
            self._usual, self._nodes_in_a_step = id(optimizer), 0
            return True
        self._usual = 0
        return not self._continues_an_update(id(optimizer), first)

    def _continues_an_update(self, optimizer: int, first: int) -> bool:
        """Whether the parameters are others, and too few autograd nodes came for a forward pass."""
        nodes = kineto.autograd_nodes()
        made, has_others = nodes - self._nodes, optimizer == self._optimizer and not self._alike
        if has_others and 2 * made <= self._nodes_in_a_step and self._pieces < _MAX_PIECES:
            self._pieces += 1
            return True
        self._optimizer, self._first = optimizer, first
        self._nodes, self._nodes_in_a_step, self._pieces = nodes, made, 0
        return False


class _CudaGraphs:
    """A graph that holds the optimizer's step runs no hook, so its replay counts as a step."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.latest: int | None = None
        self._with_a_step: set[int] = set()

    def capturing(self, graph: object, *_: object) -> None:
        self.latest = id(graph)
        self._with_a_step.discard(id(graph))

    def takes_the_step(self) -> bool:
        """Whether a step is only being captured into a graph, and not run."""
        if self.latest is None or not cuda.capturing_a_graph():
            return False
        self._with_a_step.add(self.latest)
        return True

    def replaying(self, graph: object) -> After | None:
        return partial(self._agent.stepped, id(graph)) if id(graph) in self._with_a_step else None


def _watch_process_group(agent: Agent, c10d: ModuleType) -> None:
    def join(group: Any) -> None:
        if isinstance(group, torch._C._distributed_c10d.ProcessGroup):
            agent.identity.update(rank=group.rank(), world_size=group.size())
            agent.connect()

    observe(c10d, "_update_default_pg", join)
    for joining in ("rendezvous", "_new_process_group_helper"):  # Either may wait for ever.
        observe(c10d, joining, lambda *_: agent.connect())
    join(c10d.GroupMember.WORLD)
