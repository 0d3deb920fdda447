"""Times what holds up the training thread: checkpoints, compilation and collections."""

from __future__ import annotations

import gc
from functools import partial

import torch

from . import dynamo, garbage, stacks
from .core import Agent
from .imports import when_imported
from .patching import After, observe
from .recorder import gc_total_s

_TIMED = (
    ("torch.serialization", "save", "checkpoint"),
    ("torch.distributed.checkpoint.state_dict_saver", "save", "checkpoint"),
    ("torch.distributed.checkpoint.state_dict_saver", "async_save", "checkpoint"),
    ("safetensors.torch", "save_file", "checkpoint"),
    (dynamo.COMPILER, "_compile", "compile"),
)


def install(agent: Agent) -> None:
    gc.callbacks.append(garbage.timer(gc_total_s))
    observe(torch.autograd.set_detect_anomaly, "__init__", partial(_switching, agent))
    observe(torch.autograd.detect_anomaly, "__enter__", partial(_switching, agent))
    patched_by_the_job = torch.save is not torch.serialization.save
    for module, name, phase in _TIMED:
        when_imported(module, partial(observe, name=name, before=partial(_timing, agent, phase)))
    if patched_by_the_job:
        observe(torch, "save", partial(_timing, agent, "checkpoint"))
    else:
        torch.save = torch.serialization.save  # Pickle looks for it under that name.
        # TorchScript knows `save` by its `id`, and would otherwise try to compile the wrapper.
        torch.jit._builtins._builtin_ops.append((torch.save, "aten::save"))  # Keeps it alive.
        if torch.jit._builtins._builtin_table is not None:
            torch.jit._builtins._register_builtin(torch.save, "aten::save")


def _switching(agent: Agent, *_: object) -> After:
    def note_site() -> None:
        if torch.is_anomaly_enabled():
            agent.recorder.sites["debug"] = stacks.here()

    return note_site


def _timing(agent: Agent, phase: str, *_: object) -> After | None:
    recorder, tracer = agent.recorder, agent.tracer
    if not recorder.on_training_thread() or recorder.phase == phase or tracer is None:
        return None
    recorder.sites[phase] = stacks.here()
    tracer.open_range(phase, f"underrun::{phase}")
    began, outer = recorder.mark(), recorder.enter(phase)

    def after_phase() -> None:
        recorder.leave(outer)
        recorder.charge(phase, began)
        tracer.close_range(phase)

    return after_phase
