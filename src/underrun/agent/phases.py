"""Times what holds up the training thread: checkpoints, compilation and collections."""

from __future__ import annotations

import functools
import gc
import sys
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from ..protocol import PHASES
from . import garbage, stacks
from .imports import when_imported
from .patching import Function, wrap
from .recorder import CHECKPOINT, COMPILE, gc_total_s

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
    if not recorder.on_training_thread() or recorder.phase == phase or tracer is None:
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
