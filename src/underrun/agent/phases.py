"""Times what holds up the training thread: loaders, checkpoints, compilation and collections."""

from __future__ import annotations

import functools
import gc
import sys
from threading import get_ident
from time import perf_counter
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling as is_compiling  # While it reads a wrapper.
from torch.utils.data import dataloader

from ..protocol import PHASES
from . import garbage, stacks
from .imports import when_imported
from .patching import Function, wrap
from .recorder import CHECKPOINT, COMPILE, MAX_LOADERS, Loader, Recorder, gc_total_s

if TYPE_CHECKING:
    from .runtime import Agent

COMPILER = "torch._dynamo.convert_frame"
_TIMED = (
    ("torch.serialization", "save", CHECKPOINT),
    ("torch.distributed.checkpoint.state_dict_saver", "save", CHECKPOINT),
    ("torch.distributed.checkpoint.state_dict_saver", "async_save", CHECKPOINT),
    ("safetensors.torch", "save_file", CHECKPOINT),
    (COMPILER, "_compile", COMPILE),
)


def install(agent: Agent) -> None:
    gc.callbacks.append(garbage.timer(gc_total_s))
    _watch_evaluation(agent)
    _watch_loaders(agent)
    patched_by_the_job = torch.save is not torch.serialization.save
    for module, function, phase in _TIMED:
        around = functools.partial(_timed, agent, phase)
        when_imported(module, functools.partial(wrap, name=function, around=around))
    if patched_by_the_job:
        wrap(torch, "save", functools.partial(_timed, agent, CHECKPOINT))
    else:
        torch.save = torch.serialization.save  # Pickle looks for it under that name.
        # TorchScript knows `save` by its `id`, and would otherwise try to compile the wrapper.
        torch.jit._builtins._builtin_ops.append((torch.save, "aten::save"))  # Keeps it alive.
        torch.jit._builtins._register_builtin(torch.save, "aten::save")


def _timed(agent: Agent, phase: int, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    recorder, tracer = agent.recorder, agent.tracer
    if get_ident() != recorder.thread or recorder.phase == phase or tracer is None:
        return original(*args, **kwargs)
    recorder.sites[PHASES[phase]] = stacks.walk(sys._getframe())
    began, outer, recorder.phase = recorder.mark(), recorder.phase, phase
    try:
        tracer.open_range(phase, f"underrun::{PHASES[phase]}")
        return original(*args, **kwargs)
    finally:
        recorder.phase, recorder.progressed_at = outer, perf_counter()
        tracer.close_range(phase)
        recorder.charge(phase, began)


def _watch_evaluation(agent: Agent) -> None:
    def evaluating(original: Function, module: object, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and get_ident() == agent.recorder.thread:
            agent.recorder.see_sign_of_evaluation(type(module))
            _between_steps(agent)
        return original(module, *args, **kwargs)

    def watch_transformers(modeling: ModuleType) -> None:
        if "eval" in vars(modeling.PreTrainedModel):  # It does not call torch's.
            wrap(modeling.PreTrainedModel, "eval", evaluating)

    wrap(torch.nn.Module, "eval", evaluating)
    when_imported("transformers.modeling_utils", watch_transformers)


def _watch_loaders(agent: Agent) -> None:
    fetch, is_grad_enabled = dataloader._BaseDataLoaderIter.__next__, torch.is_grad_enabled

    @functools.wraps(fetch)  # Not `wrap`: each call here adds most of a microsecond to a step.
    def fetching(iterator: Any) -> Any:
        recorder = agent.recorder
        if is_compiling() or get_ident() != recorder.thread:
            return fetch(iterator)
        loader = iterator._underrun_loader
        if loader is not recorder.feeder or not is_grad_enabled():
            loader = iterator._underrun_loader = _loader(
                recorder, iterator._dataset, iterator._num_workers, iterator._pin_memory
            )
            recorder.turn_to(loader, is_grad_enabled())
            _between_steps(agent)
        elif agent.tracer is not None and agent.tracer.session is not None:
            _between_steps(agent)
        loader.batches += 1
        return recorder.wait_for(loader, fetch, iterator, not iterator._num_yielded)

    def starting_epoch(original: Function, source: Any, /) -> Any:
        recorder = agent.recorder
        if is_compiling() or get_ident() != recorder.thread:
            return original(source)
        loader = _loader(recorder, source.dataset, source.num_workers, source.pin_memory)
        loader.facts["persistent"] = bool(source.persistent_workers)
        loader.facts["batch_size"] = None if source.batch_size is None else int(source.batch_size)
        loader.restarts += 1
        recorder.turn_to(loader, is_grad_enabled())
        _between_steps(agent)
        return recorder.wait_for(loader, original, source, True)

    dataloader._BaseDataLoaderIter._underrun_loader = object()  # Until its first fetch.
    dataloader._BaseDataLoaderIter.__next__ = fetching
    wrap(dataloader.DataLoader, "__iter__", starting_epoch)


def _loader(recorder: Recorder, dataset: object, workers: int, pin_memory: bool) -> Loader:
    loaders, key = recorder.loaders, id(dataset)
    if key not in loaders and len(loaders) >= MAX_LOADERS:
        return next(reversed(loaders.values()))  # The last stands for all that follow.
    if key not in loaders:
        facts = {"dataset": type(dataset).__name__, "workers": int(workers)}
        facts.update(pin_memory=bool(pin_memory), stack=stacks.walk(sys._getframe()))
        loaders[key] = Loader(len(loaders), facts)
    return loaders[key]


def _between_steps(agent: Agent) -> None:
    """Keeps a trace from running on into an evaluation pass, where no step would end it."""
    if agent.tracer is None:
        return
    if agent.recorder.evaluating_since is None:
        agent.tracer.cut_if_overdue()
        return
    agent.tracer.interrupt("the job began an evaluation pass")
    if agent.chores_due:
        agent.do_chores()
