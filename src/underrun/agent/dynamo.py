"""Keeps `torch.compile` from compiling the agent, without importing dynamo."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType

import torch

from . import patching

COMPILER = "torch._dynamo.convert_frame"


def hide_agent() -> None:
    """Dynamo skips torch's own functions when a compiled function calls them, but not ours."""
    frames = torch._C._dynamo.eval_frame
    for module, code in _agent_code():
        if hasattr(frames, "set_code_exec_strategy"):
            actions = frames._FrameAction
            # What a wrapper calls is the job's, and is compiled as it would have been.
            callees = actions.DEFAULT if module == patching.__name__ else actions.SKIP
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(actions.SKIP, callees))
        elif hasattr(frames, "skip_code"):
            frames.skip_code(code)


def is_compiled(code: CodeType) -> bool:
    """Whether dynamo wrote this code in place of the job's."""
    return code in getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())


def _agent_code() -> Iterator[tuple[str, CodeType]]:
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}."):
            things = [t for t in vars(module).values() if getattr(t, "__module__", None) == name]
            things += [member for t in things if isinstance(t, type) for member in vars(t).values()]
            for thing in things:
                function = getattr(thing, "fget", getattr(thing, "__func__", thing))
                if isinstance(function, FunctionType):
                    yield from ((name, code) for code in _with_nested(function.__code__))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
