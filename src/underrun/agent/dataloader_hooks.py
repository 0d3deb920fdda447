"""Times the waits for DataLoaders, and passes on the signs of evaluation."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import is_grad_enabled
from torch.utils.data import dataloader

from . import get_ident, stacks
from .core import Agent
from .imports import when_imported
from .patching import After, observe
from .recorder import LoaderTimes, Recorder

MAX_LOADERS = 16


def install(agent: Agent) -> None:
    def watch_transformers(modeling: ModuleType) -> None:
        if "eval" in vars(modeling.PreTrainedModel):  # It does not call torch's.
            observe(modeling.PreTrainedModel, "eval", partial(_evaluating, agent))

    observe(dataloader._BaseDataLoaderIter, "__next__", partial(_fetching, agent))
    observe(dataloader.DataLoader, "__iter__", partial(_starting_epoch, agent))
    observe(torch.nn.Module, "eval", partial(_evaluating, agent))
    when_imported("transformers.modeling_utils", watch_transformers)


def _evaluating(agent: Agent, module: object, *_: object) -> None:
    if agent.recorder.on_training_thread():
        agent.evaluation.note_sign(type(module))
        agent.between_steps()


def _fetching(agent: Agent, iterator: object, loader: LoaderTimes | None = None) -> After | None:
    """Of a batch, or with `loader` of its epoch's start. It makes few calls, as each takes time."""
    recorder, restart = agent.recorder, True
    if recorder.thread != get_ident():
        return None
    if loader is None:
        fields = iterator.__dict__  # Not attributes: a subclass may lack them, or compute them.
        loader = recorder.loaders.get(id(fields.get("_dataset"))) or _loader(recorder, fields, "_")
        loader.batches += 1
        restart = not fields.get("_num_yielded")
    if recorder.phase == "data":  # A dataset that reads from a loader of its own.
        return None
    agent.evaluation.note_fetch(loader, is_grad_enabled())
    if recorder.evaluating or (agent.tracer and agent.tracer.script):
        agent.between_steps()
    began, outer, recorder.phase = recorder.mark(), recorder.phase, "data"
    return lambda: recorder.end_wait(loader, began, outer, restart)


def _starting_epoch(agent: Agent, source: object) -> After | None:
    if not agent.recorder.on_training_thread():
        return None
    fields = vars(source)
    loader = _loader(agent.recorder, fields, prefix="")
    batch_size = fields.get("batch_size")
    loader.facts["persistent"] = bool(fields.get("persistent_workers"))
    loader.facts["batch_size"] = batch_size if type(batch_size) is int else None
    loader.restarts += 1
    return _fetching(agent, source, loader)


def _loader(recorder: Recorder, fields: dict[str, Any], prefix: str) -> LoaderTimes:
    """A loader is known by its dataset. Its iterator's fields are its own, with a prefix."""
    loaders, dataset = recorder.loaders, fields.get(prefix + "dataset")
    if id(dataset) not in loaders:
        if len(loaders) >= MAX_LOADERS:
            return next(reversed(loaders.values()))  # The last stands for all that follow.
        facts = {
            "dataset": type(dataset).__name__,
            "workers": int(fields.get(prefix + "num_workers", 0)),
            "pin_memory": bool(fields.get(prefix + "pin_memory")),
            "stack": stacks.here(),
        }
        loaders[id(dataset)] = LoaderTimes(len(loaders), facts)
    return loaders[id(dataset)]
