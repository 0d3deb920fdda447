"""Keeps `torch.compile` from compiling the agent, without importing dynamo."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType

import torch

from .patching import Function


def hide_agent() -> None:
    """Dynamo skips torch's own functions when a compiled function calls them, but not ours."""
    frames = torch._C._dynamo.eval_frame
    for code in _agent_code():
        if hasattr(frames, "skip_code"):
            frames.skip_code(code)
        elif hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
            frames.set_code_exec_strategy(code, skip)


def opaque(function: Function) -> Function:
    """Like `torch.compiler.disable`, but at no cost, for a function that calls only the agent.

    Dynamo knows a disabled function by a mark. Where it does not, this is `disable` itself.
    """
    disabled: Function = torch.compiler.disable(function)
    frames = torch._C._dynamo.eval_frame
    hidden = hasattr(frames, "skip_code") or hasattr(frames, "set_code_exec_strategy")
    if not (hidden and hasattr(disabled, "_torchdynamo_disable")):
        return disabled
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return function


def in_an_operator() -> bool:
    """Whether C++ called this Python code, and so may have a profiler's range open around it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_filename.endswith("_dynamo/eval_frame.py"):
            if code.co_name != "__call__":  # That is a compiled module, on its way in.
                return True
        elif code.co_filename.endswith(("autograd/function.py", "torch/_ops.py")):
            return True
        frame = frame.f_back
    return False


def _agent_code() -> Iterator[CodeType]:
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}."):
            things = [t for t in vars(module).values() if getattr(t, "__module__", None) == name]
            things += [member for t in things if isinstance(t, type) for member in vars(t).values()]
            for thing in things:
                function = getattr(thing, "fget", thing)
                if isinstance(function, FunctionType):
                    yield from _with_nested(function.__code__)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
