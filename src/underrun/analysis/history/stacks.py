"""What a Python stack says that its thread is doing, and at which of the user's lines."""

import re
from typing import Literal

from underrun.records.recording import Frame

Stack = tuple[Frame, ...]
"""Innermost first."""
Activity = Literal["collective", "backward", "torch", "inside", "outside"]
"""`torch` is its layers, optimizers and compiler. The last two are any other code, run `inside`
a module's call or an optimizer's step, or `outside` them."""

_GENERATED = re.compile(r"/torchinductor_|^<(?!string>|stdin>|ipython)")
_COLLECTIVE = re.compile(r"(^|/)torch/(distributed/(?!checkpoint/)|nn/parallel/distributed)")
_TORCH = re.compile(
    r"(^|/)torch/(nn/|optim/|autograd/|amp/|profiler/|functional|_tensor\.py|_(?!tensor))"
)
_MODEL = re.compile(r"(^|/)torch/(nn/modules/module\.py|optim/|autograd/|_dynamo/)")


def is_users(frame: Frame) -> bool:
    return not (frame.library or _GENERATED.search(frame.file))


def users_frame(stack: Stack) -> Frame | None:
    """The innermost that is not library code. A job may itself be an installed package."""
    installed = (
        frame
        for frame in stack
        if "-packages/" in frame.file and "-packages/torch/" not in frame.file
    )
    return next(filter(is_users, stack), None) or next(installed, None)


def location(frame: Frame | None) -> str | None:
    return f"{frame.file}:{frame.line} in {frame.function}" if frame else None


def outside_the_model(stack: Stack) -> Stack:
    """The frames that lead to the outermost call of a module."""
    calls = [depth for depth, frame in enumerate(stack) if frame.function == "_call_impl"]
    return stack[calls[-1] :] if calls else stack


def activity(stack: Stack) -> Activity:
    top = stack[0] if stack else Frame("", 0, "", True)
    if _COLLECTIVE.search(top.file):
        return "collective"
    if top.function in ("_engine_run_backward", "backward") and _TORCH.search(top.file):
        return "backward"
    if not stack or _TORCH.search(top.file) or _GENERATED.search(top.file):
        return "torch"
    return "inside" if any(_MODEL.search(frame.file) for frame in stack) else "outside"
