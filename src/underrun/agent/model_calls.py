"""Gives steps to a job that does not train: each outermost call of its model is one.

Module calls are wrapped only until the job shows that it trains, which is before its first forward
pass as a rule. torch's global hooks would not do, as they make `torch.compile` warn.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from sys import _getframe, getrecursionlimit
from time import perf_counter
from types import ModuleType
from weakref import ref

import torch
from torch import is_grad_enabled
from torch.utils.data import get_worker_info

from . import dynamo
from .core import Agent
from .imports import when_imported
from .patching import After, Patch, observe
from .steps import StepSources

PROBE_S = 1.0
"""Calls count once they have gone on for this long, so that a few on the way to training do not."""
PROBE_WITH_OPTIMIZER_S = 30.0
MIN_CALLS = 3
MAX_FRAMES = 250
"""Whatever the recursion limit, since the C stack has one of its own."""
_DEPTH_CHECK_CALLS = 16
_OUTSIDE = type(None)


def install(agent: Agent) -> None:
    calls = ModelCalls(agent)
    agent.stop_counting_calls = calls.stop
    os.register_at_fork(after_in_child=calls.reset)
    observe(torch.cuda.CUDAGraph, "capture_begin", calls.before_graph_capture)
    when_imported("torch._dynamo.utils", calls.show_original)
    when_imported(dynamo.COMPILER, partial(observe, name="_compile", before=calls.before_compile))


class ModelCalls:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._original = torch.nn.Module.__call__
        self._of_all_modules = Patch(torch.nn.Module, "__call__", self._calling)
        self._patch: Patch | None = self._of_all_modules
        self.reset()
        self._patch.apply()

    def reset(self) -> None:
        self._inside: Callable[[], object] = _OUTSIDE
        """Of a call on any thread, since `DataParallel` calls its replicas on threads of their own.

        It is a weak reference to what ends the call, which an interrupt may keep from running.
        """
        self._compiled_class: type | None = None
        """That of the outermost module, if `torch.compile` made it."""
        self._models = StepSources()
        self._first_at: float | None = None
        self._calls = self._nested = 0
        self._in_calls_s = 0.0

    def stop(self) -> None:
        patch, self._patch = self._patch, None
        if patch is not None:
            patch.undo()
            self._agent.recorder.end_inference()

    def show_original(self, utils: ModuleType) -> None:
        """Dynamo notes torch's function as it loads, and compiles otherwise if that has changed."""
        if getattr(vars(utils).get("unpatched_nn_module_call"), "__wrapped__", 0) is self._original:
            vars(utils)["unpatched_nn_module_call"] = self._original

    def before_compile(self, *_: object) -> None:
        """Dynamo must not meet the wrapper. It does not look at the call of a compiled module."""
        self._of_all_modules.undo()
        if self._patch is not self._of_all_modules:
            return
        if self._inside() and self._compiled_class and "__call__" in vars(self._compiled_class):
            self._patch = Patch(self._compiled_class, "__call__", self._calling)
            self._patch.apply()
        else:
            self.stop()

    def before_graph_capture(self, *_: object) -> None:
        """The graph's replays will do the model's work with no call of it."""
        if not self._inside():
            self.stop()

    def _calling(self, module: object, *_: object) -> After | None:
        if self._inside():
            self._nested += 1
            if not self._nested % _DEPTH_CHECK_CALLS and _is_deep():
                self.stop()  # The wrappers' frames could take it past the recursion limit.
            return None
        if self._patch is None:
            self._of_all_modules.undo()  # Another patch may have lain over it at the stop.
            return None
        agent = self._agent
        if agent.recorder.phase:
            return None
        agent.recorder.progressed_at = began = perf_counter()  # Also in a call that is no step.
        if _is_traced():
            return None
        # The search for an optimizer takes longer than a small model does.
        trains = agent.periodic_work_due and is_grad_enabled() and _has_optimizer()
        if trains or get_worker_info():
            self.stop()
            return None
        fields = vars(module)
        if not (fields.get("_modules") or fields.get("_parameters")):  # A loss, or a transform.
            return None
        kind = type(module)
        self._compiled_class = kind if kind.__module__ == "torch._dynamo.eval_frame" else None
        after = partial(self._called, id(module), began)
        self._inside = ref(after)
        return after

    def _called(self, model: int, began: float) -> None:
        self._inside, now = _OUTSIDE, perf_counter()
        self._in_calls_s += now - began
        if self._patch is None or not self._models.counts(model):
            return
        in_calls_s, self._in_calls_s = self._in_calls_s, 0.0
        if self._agent.recorder.calls_s or self._has_gone_on(now):
            self._agent.model_stepped(in_calls_s)

    def _has_gone_on(self, now: float) -> bool:
        self._first_at, self._calls = self._first_at or now, self._calls + 1
        if self._calls < MIN_CALLS or now - self._first_at < PROBE_S:
            return False
        return now - self._first_at >= PROBE_WITH_OPTIMIZER_S or not _has_optimizer()


def _has_optimizer() -> bool:
    """torch marks a class's `step` when the first of that class is made."""
    classes: list[type] = [torch.optim.Optimizer]
    for kind in classes:
        if getattr(vars(kind).get("step"), "__dict__", {}).get("hooked"):
            return True
        classes += type.__subclasses__(kind)
    return False


def _is_traced() -> bool:
    """By TorchScript or an exporter, which would record the profiler's ops in the job's graph."""
    return bool(torch._C._get_tracing_state() or torch._C._len_torch_dispatch_stack())


def _is_deep() -> bool:
    try:
        return bool(_getframe(min(getrecursionlimit() // 4, MAX_FRAMES)))
    except ValueError:
        return False
