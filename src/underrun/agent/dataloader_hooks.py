"""Times the waits for DataLoaders, finds their workers, and passes on the signs of evaluation."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import is_grad_enabled
from torch.utils.data import _utils, dataloader

from . import datasets, get_ident, in_worker, stacks
from .core import Agent
from .imports import when_imported
from .patching import After, observe
from .recorder import LoaderTimes, Recorder

MAX_LOADERS = 16


def install(agent: Agent) -> None:
    def watch_transformers(modeling: ModuleType) -> None:
        if "eval" in vars(modeling.PreTrainedModel):  # It does not call torch's.
            observe(modeling.PreTrainedModel, "eval", partial(_evaluating, agent))

    def watch_torchdata(stateful: ModuleType) -> None:
        # Unlike its iterator's `__next__`, this does not call torch's.
        observe(stateful.StatefulDataLoader, "__iter__", partial(_starting_epoch, agent))

    observe(dataloader._BaseDataLoaderIter, "__next__", partial(_fetching, agent))
    observe(dataloader.DataLoader, "__iter__", partial(_starting_epoch, agent))
    observe(torch.nn.Module, "eval", partial(_evaluating, agent))
    # The first thing that a worker calls, torchdata's too, however it was started.
    observe(_utils.signal_handling, "_set_worker_signal_handlers", in_worker.start)
    when_imported("torchdata.stateful_dataloader.stateful_dataloader", watch_torchdata)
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
        if restart or loader.batches == 1:
            _note_workers(loader, fields)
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
    loader.facts["starting"] = True
    loader.restarts += 1
    return _fetching(agent, source, loader)


def _note_workers(loader: LoaderTimes, fields: dict[str, Any]) -> None:
    loader.facts["starting"] = False
    if type(workers := fields.get("_workers")) is list:
        started = (getattr(worker, "__dict__", {}).get("_popen") for worker in workers)
        loader.facts["worker_pids"] = [process.pid for process in started if process]
        if "rows" not in loader.facts:
            loader.facts["rows"] = None  # If the search fails, it is not tried in each epoch.
            loader.facts["rows"] = datasets.largest_container(fields.get("_dataset"))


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
