"""Where the agent learns of steps, process groups, CUDA graphs and the job's own profiler."""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from collections.abc import Callable
from time import perf_counter
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.autograd.profiler as autograd_profiler

from . import cuda, dynamo, feeding, phases
from .imports import when_imported
from .patching import Function, wrap
from .tracer import Tracer

if TYPE_CHECKING:
    from .runtime import Agent


class Hooks:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._step_hook_added = False
        self._graphs_with_a_step: weakref.WeakSet[object] = weakref.WeakSet()
        self._unwrap_module_call: Callable[[], None] | None = None
        self._compiling = threading.RLock()

    @property
    def _tracer(self) -> Tracer:
        assert self._agent.tracer is not None
        return self._agent.tracer

    def install(self, late: bool) -> None:
        """`late` says that the job has run since it imported torch."""
        dynamo.hide_agent()
        wrap(torch.optim.Optimizer, "__init__", self._building_optimizer)
        wrap(torch.optim.Optimizer, "__setstate__", self._building_optimizer)
        wrap(autograd_profiler, "_prepare_profiler", self._job_profiling)
        wrap(autograd_profiler, "_enable_profiler", self._job_profiling)
        wrap(autograd_profiler, "_disable_profiler", self._job_done_profiling)
        wrap(torch.cuda.CUDAGraph, "capture_begin", self._capturing_graph)
        wrap(torch.cuda.CUDAGraph, "replay", self._replaying_graph)
        when_imported("torch.autograd.profiler_legacy", self._watch_legacy_profiler)
        when_imported("torch.distributed.distributed_c10d", self._watch_process_group)
        when_imported(phases.COMPILER, lambda module: wrap(module, "_compile", self._compile))
        feeding.install(self._agent)
        phases.install(self._agent)
        torch.cuda._lazy_call(self._agent.connect)
        if late:
            self._catch_up()

    def in_forked_child(self) -> None:
        self._compiling = threading.RLock()
        self._restore_module_call()

    # A step that runs on, with no loader and no `eval()` to tell of it

    def watch_overdue_step(self) -> None:
        """Called on the link's thread. While a traced step is overdue, module calls can cut it."""
        overdue = perf_counter() > self._tracer.overdue_at
        if overdue == (self._unwrap_module_call is None) and self._compiling.acquire(False):
            try:
                if overdue:
                    self._unwrap_module_call = wrap(torch.nn.Module, "__call__", self._calling)
                else:
                    self._restore_module_call()
            finally:
                self._compiling.release()

    def _calling(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._tracer.cut_if_overdue()
        return original(*args, **kwargs)

    def _compile(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Code compiled with the wrapper in place would be compiled again once it has gone."""
        with self._compiling:
            self._restore_module_call()
            return original(*args, **kwargs)

    def _restore_module_call(self) -> None:
        unwrap, self._unwrap_module_call = self._unwrap_module_call, None
        if unwrap:
            unwrap()

    # Steps

    def _catch_up(self) -> None:
        kinds = {type(thing) for thing in gc.get_objects()}
        if any(issubclass(kind, torch.optim.Optimizer) for kind in kinds):
            self._add_step_hook()
        if any(
            issubclass(kind, (autograd_profiler.profile, torch.profiler.profile)) for kind in kinds
        ):
            self._tracer.guards.job_profiles = True
        if any(issubclass(kind, torch.cuda.CUDAGraph) for kind in kinds):
            self._tracer.guards.uses_cuda_graphs = True

    def _building_optimizer(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._add_step_hook()
        return result

    def _add_step_hook(self) -> None:
        """Waits for the first optimizer, since `disable` imports dynamo, as its step does too."""
        if self._step_hook_added:
            return
        self._step_hook_added = True
        agent, stepped = self._agent, torch.compiler.disable(self._agent.stepped)

        def after_step(optimizer: object, _args: object, _kwargs: object) -> None:
            if optimizer is agent.only_to_time():
                agent.recorder.end_step()
            else:
                stepped(optimizer)

        register = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook
        register(dynamo.opaque(after_step))

    def _capturing_graph(self, original: Function, graph: Any, /, *a: Any, **kw: Any) -> Any:
        self._tracer.guards.uses_cuda_graphs = True
        self._tracer.stand_down("the job began to capture a CUDA graph")
        held = weakref.ref(graph)  # The job may want its memory back.

        def takes_the_step() -> bool:
            if capturing := cuda.capturing_a_graph():
                self._graphs_with_a_step.add(held())
            return capturing

        self._agent.graph_takes_the_step = takes_the_step
        self._agent.wake()
        return original(graph, *a, **kw)

    def _replaying_graph(self, original: Function, graph: Any, /) -> Any:
        """A graph that holds the optimizer's step runs no hook, so its replay counts as one."""
        result = original(graph)
        if self._graphs_with_a_step and graph in self._graphs_with_a_step:
            self._agent.stepped(graph)
        return result

    def _watch_process_group(self, c10d: ModuleType) -> None:
        def changing(original: Function, group: Any, /) -> Any:
            result = original(group)
            self._join(group)
            return result

        wrap(c10d, "_update_default_pg", changing)
        self._join(c10d.GroupMember.WORLD)

    def _join(self, group: Any) -> None:
        if hasattr(group, "rank"):
            self._agent.identity.update(rank=group.rank(), world_size=group.size())
            self._agent.connect()

    # The job's own profiler

    def _job_profiling(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._tracer.yield_to_job()
        return original(*args, **kwargs)

    def _job_done_profiling(self, original: Function, /) -> Any:
        try:
            return original()
        finally:
            self._tracer.job_is_profiling = False

    def _watch_legacy_profiler(self, legacy: ModuleType) -> None:
        wrap(legacy, "_enable_profiler_legacy", self._job_profiling)
        wrap(legacy, "_disable_profiler_legacy", self._job_done_profiling)
