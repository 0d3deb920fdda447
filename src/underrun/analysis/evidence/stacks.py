"""What a Python stack says that its thread is doing, and at which of the user's lines."""

import re
from typing import Literal

from underrun.frames import NO_FILE
from underrun.records.findings import Site
from underrun.records.recording import Frame

Stack = tuple[Frame, ...]
"""Innermost first."""
Activity = Literal["collective", "backward", "torch", "inside", "outside"]
"""`torch` is its layers, optimizers and compiler, and its calls that wait for the GPU. The last two
are any other code, run `inside` a module's call or an optimizer's step, or `outside` them."""

WAITING = ("backward", "collective")
"""What a thread waits in for the GPU or for other ranks."""

_COLLECTIVE = re.compile(r"(^|/)torch/(distributed/(?!checkpoint/)|nn/parallel/distributed)")
_TORCH = re.compile(
    r"(^|/)torch/(nn/|optim/|autograd/|amp/|profiler/|functional|_tensor\.py|_(?!tensor))"
    r"|/torchinductor_|^<(?!string>|stdin>|ipython)"
)
_DEVICE = re.compile(r"(^|/)torch/(cuda|accelerator)/")
_MODEL = re.compile(r"(^|/)torch/(nn/modules/module\.py|optim/|autograd/|_dynamo/)")


def users_line(stack: Stack, installed_too: bool = True) -> Site | None:
    """The innermost that is not library code. A job may itself be an installed package."""
    frames = sorted((f for f in stack if not f.library), key=lambda frame: frame.file == NO_FILE)
    if installed_too:
        frames += [f for f in stack if "-packages/" in f.file and "-packages/torch/" not in f.file]
    return next((Site(frame.file, frame.line, frame.function) for frame in frames), None)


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
    waits_for_gpu = top.function in ("synchronize", "replay") and _DEVICE.search(top.file)
    if not stack or waits_for_gpu or _TORCH.search(top.file):
        return "torch"
    return "inside" if any(_MODEL.search(frame.file) for frame in stack) else "outside"
