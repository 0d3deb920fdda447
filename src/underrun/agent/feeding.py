"""Times the waits for DataLoaders, and tells training from evaluation."""

from __future__ import annotations

import functools
import sys
import weakref
from time import perf_counter
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling as is_compiling  # While it reads a wrapper.
from torch.utils.data import dataloader

from . import stacks
from .imports import when_imported
from .patching import Function, wrap
from .recorder import DATA, MAX_LOADERS, Loader, Recorder, gc_total_s

if TYPE_CHECKING:
    from .runtime import Agent


def install(agent: Agent) -> None:
    _watch_evaluation(agent)
    _watch_loaders(agent)


def _watch_evaluation(agent: Agent) -> None:
    def evaluating(original: Function, module: object, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and agent.recorder.on_training_thread():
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

    @functools.wraps(fetch)
    def fetching(iterator: Any) -> Any:
        """Runs in every step, where a call costs a microsecond. So it does without `wrap`."""
        recorder = agent.recorder
        if is_compiling() or not recorder.on_training_thread():
            return fetch(iterator)
        loader = recorder.feeder
        if (
            loader is None
            or loader.iterator() is not iterator
            or not iterator._num_yielded
            or recorder.phase is not None
            or not is_grad_enabled()
            or recorder.traced
        ):
            return fetching_unusually(iterator, recorder)
        loader.batches += 1
        loader.last_step = recorder.steps
        recorder.phase, began = DATA, perf_counter() - gc_total_s[0] - recorder.rare_s
        try:
            return fetch(iterator)
        finally:
            recorder.phase = None
            now = recorder.progressed_at = perf_counter()
            wait_s = now - gc_total_s[0] - recorder.rare_s - began
            if wait_s > 0.0 and recorder.evaluating_since is None:
                recorder.data_s += wait_s
                loader.wait_s += wait_s
                if wait_s > recorder.longest_wait_s:
                    recorder.longest_wait_s, recorder.slowest_loader = wait_s, loader.index

    def fetching_unusually(iterator: Any, recorder: Recorder) -> Any:
        loader = _loader(recorder, iterator._dataset, iterator._num_workers, iterator._pin_memory)
        loader.iterator = weakref.ref(iterator)
        if loader is not recorder.feeder or not is_grad_enabled():
            recorder.turn_to(loader, is_grad_enabled())
        _between_steps(agent)
        loader.batches += 1
        return recorder.wait_for(loader, fetch, iterator, not iterator._num_yielded)

    def starting_epoch(original: Function, source: Any, /) -> Any:
        recorder = agent.recorder
        if is_compiling() or not recorder.on_training_thread():
            return original(source)
        loader = _loader(recorder, source.dataset, source.num_workers, source.pin_memory)
        loader.facts["persistent"] = bool(source.persistent_workers)
        loader.facts["batch_size"] = None if source.batch_size is None else int(source.batch_size)
        loader.restarts += 1
        recorder.turn_to(loader, is_grad_enabled())
        _between_steps(agent)
        return recorder.wait_for(loader, original, source, True)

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
