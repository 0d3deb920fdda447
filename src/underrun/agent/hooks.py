"""Every place where the agent touches torch. Each wrapper calls the original, unchanged."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.autograd.profiler as autograd_profiler
from torch.utils.data import dataloader

from . import cuda, dynamo, stacks
from .imports import when_imported
from .patching import Function, wrap
from .recorder import CHECKPOINT, COMPILE, DATA, GC, MAX_LOADERS, Loader
from .tracer import Tracer

if TYPE_CHECKING:
    from .runtime import Agent

_RANGES = {GC: "underrun::gc", CHECKPOINT: "underrun::checkpoint", COMPILE: "underrun::compile"}
_is_compiling = torch.compiler.is_compiling
"""True only while dynamo reads a wrapper, which must then look like the original alone."""


class Hooks:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._step_hook_added = False
        self._graph_being_captured: object = None
        self._graphs_with_a_step: weakref.WeakSet[object] = weakref.WeakSet()
        self._gc_began = (0.0, 0.0)
        self._unwrap_module_call: Callable[[], None] | None = None

    @property
    def _tracer(self) -> Tracer:
        assert self._agent.tracer is not None
        return self._agent.tracer

    def install(self, late: bool) -> None:
        """`late` says that the job has run since it imported torch."""
        dynamo.hide_agent()
        wrap(torch.optim.Optimizer, "__init__", self._building_optimizer)
        wrap(torch.nn.Module, "eval", self._evaluating)
        wrap(dataloader.DataLoader, "__iter__", self._starting_epoch)
        wrap(dataloader._BaseDataLoaderIter, "__next__", self._fetching)
        wrap(autograd_profiler, "_prepare_profiler", self._job_profiling)
        wrap(autograd_profiler, "_enable_profiler", self._job_profiling)
        wrap(autograd_profiler, "_disable_profiler", self._job_done_profiling)
        wrap(torch.cuda.CUDAGraph, "capture_begin", self._capturing_graph)
        wrap(torch.cuda.CUDAGraph, "replay", self._replaying_graph)
        self._time("torch.serialization", CHECKPOINT, "save")
        torch.save = torch.serialization.save
        self._time(
            "torch.distributed.checkpoint.state_dict_saver", CHECKPOINT, "save", "async_save"
        )
        self._time("safetensors.torch", CHECKPOINT, "save_file")
        self._time("torch._dynamo.convert_frame", COMPILE, "_compile")
        when_imported("torch.autograd.profiler_legacy", self._watch_legacy_profiler)
        when_imported("torch.distributed.distributed_c10d", self._watch_process_group)
        gc.callbacks.append(self._collecting)
        torch.cuda._lazy_call(self._agent.connect)
        if late:
            self._catch_up()

    def cut_overdue_step(self) -> None:
        """Called on the link's thread: has the next module call stop a trace that runs on."""
        if self._unwrap_module_call is None:
            self._unwrap_module_call = wrap(torch.nn.Module, "__call__", self._calling_module)

    def restore_module_call(self) -> None:
        unwrap, self._unwrap_module_call = self._unwrap_module_call, None
        if unwrap:
            unwrap()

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

    # Steps

    def _building_optimizer(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not _is_compiling():
            self._add_step_hook()
        return result

    def _add_step_hook(self) -> None:
        """Waits for the first optimizer, since `disable` imports dynamo and so does that."""
        if self._step_hook_added:
            return
        self._step_hook_added = True
        agent = self._agent

        def after_step(optimizer: object, _args: object, _kwargs: object) -> None:
            if self._graph_being_captured is not None and cuda.capturing_a_graph():
                self._graphs_with_a_step.add(self._graph_being_captured)
            else:
                agent.optimizer_stepped(id(optimizer))

        register = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook
        register(torch.compiler.disable(after_step))

    def _capturing_graph(self, original: Function, graph: Any, /, *a: Any, **kw: Any) -> Any:
        self._tracer.guards.uses_cuda_graphs = True
        self._tracer.stand_down("the job began to capture a CUDA graph")
        self._graph_being_captured = graph
        return original(graph, *a, **kw)

    def _replaying_graph(self, original: Function, graph: Any, /) -> Any:
        """A graph that holds the optimizer's step runs no hook, so its replay counts as one."""
        result = original(graph)
        if self._graphs_with_a_step and graph in self._graphs_with_a_step:
            self._agent.optimizer_stepped(id(graph))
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

    # Phases

    def _time(self, module: str, phase: int, *functions: str) -> None:
        def timed(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            recorder = self._agent.recorder
            if get_ident() != recorder.thread or recorder.phase == phase:
                return original(*args, **kwargs)
            self._agent.note_site(phase, stacks.walk(sys._getframe()))
            began, outer, recorder.phase = (
                (perf_counter(), recorder.charged_s),
                recorder.phase,
                phase,
            )
            self._tracer.open_range(phase, _RANGES[phase])
            try:
                return original(*args, **kwargs)
            finally:
                self._tracer.close_range(phase)
                recorder.charge(phase, *began)
                recorder.phase, recorder.progressed_at = outer, perf_counter()

        def patch(imported: ModuleType) -> None:
            for function in functions:
                wrap(imported, function, timed)

        when_imported(module, patch)

    def _collecting(self, moment: str, _info: object) -> None:
        """A collection on any thread holds the GIL, and so holds up the training thread."""
        recorder, tracer = self._agent.recorder, self._tracer
        if moment == "start":
            self._gc_began = perf_counter(), recorder.charged_s
            if tracer.session:
                tracer.open_range(GC, _RANGES[GC])
        elif self._gc_began[0]:
            if tracer.session:
                tracer.close_range(GC)
            recorder.charge(GC, *self._gc_began)

    def _evaluating(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_compiling() and get_ident() == self._agent.recorder.thread:
            self._agent.recorder.see_sign_of_evaluation()
            self._between_steps()
        return original(*args, **kwargs)

    def _starting_epoch(self, original: Function, loader: Any, /) -> Any:
        if _is_compiling() or get_ident() != self._agent.recorder.thread:
            return original(loader)
        known = self._loader(loader.dataset, loader.num_workers, loader.pin_memory)
        known.facts.update(batch_size=loader.batch_size, persistent=loader.persistent_workers)
        known.restarts += 1
        return self._wait_for(known, True, original, loader)

    def _fetching(self, original: Function, iterator: Any, /) -> Any:
        if _is_compiling() or get_ident() != self._agent.recorder.thread:
            return original(iterator)
        loader = self._loader(iterator._dataset, iterator._num_workers, iterator._pin_memory)
        loader.batches += 1
        return self._wait_for(loader, iterator._num_yielded == 0, original, iterator)

    def _loader(self, dataset: object, workers: int, pin_memory: bool) -> Loader:
        loaders = self._agent.recorder.loaders
        key: object = id(dataset)
        if key not in loaders and len(loaders) >= MAX_LOADERS:
            key = next(reversed(loaders))  # The last stands for all that follow.
        if key not in loaders:
            facts = {"dataset": type(dataset).__name__, "workers": workers}
            facts.update(pin_memory=bool(pin_memory), stack=stacks.walk(sys._getframe()))
            loaders[key] = Loader(len(loaders), facts)
        return loaders[key]

    def _wait_for(self, loader: Loader, restart: bool, original: Function, subject: Any) -> Any:
        recorder = self._agent.recorder
        if recorder.phase == DATA:  # A dataset that reads from a loader of its own.
            return original(subject)
        recorder.begin_fetch(loader, torch.is_grad_enabled())
        self._between_steps()
        began, outer, recorder.phase = (perf_counter(), recorder.charged_s), recorder.phase, DATA
        try:
            return original(subject)
        finally:
            recorder.phase = outer
            recorder.end_fetch(loader, *began, restart)

    # Keeping a trace safe and bounded

    def _between_steps(self) -> None:
        agent = self._agent
        if agent.recorder.evaluating_since is not None:
            self._tracer.interrupt("the job began an evaluation pass")
            if agent.chores_due:
                agent.do_chores()
        elif self._tracer.session:
            self._tracer.cut_if_overdue()

    def _calling_module(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_compiling() and self._tracer.session and not dynamo.in_an_operator():
            self._between_steps()
        return original(*args, **kwargs)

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
