"""Runs the agent's code around a function of torch, unseen by the job."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from .failures import guarded

After = Callable[[], object]
Before = Callable[..., "After | None"]
"""Takes the call's positional arguments. May return what to call when the call has ended."""


class Patch:
    """Puts a wrapper in the place of `owner.name`, if that exists."""

    def __init__(self, owner: object, name: str, before: Before) -> None:
        self._owner, self._name = owner, name
        self._original = getattr(owner, name, None)
        self._wrapper = self._original and _wrapper(self._original, before)
        if self._wrapper and isinstance(owner, type) and self._wrapper.__name__ != name:
            # pickle finds a function by this, and `Module.__call__` has the name of its alias.
            self._wrapper.__qualname__ = f"{owner.__qualname__}.{name}"

    def apply(self) -> None:
        self._replace(self._original, self._wrapper)

    def undo(self) -> None:
        """Does nothing if the job has replaced the function since."""
        self._replace(self._wrapper, self._original)

    def _replace(self, old: object, new: object) -> None:
        if old is not None and getattr(self._owner, self._name, None) is old:
            setattr(self._owner, self._name, new)


def observe(owner: object, name: str, before: Before) -> None:
    Patch(owner, name, before).apply()


def _wrapper(original: Callable[..., Any], before: Before) -> Callable[..., Any]:
    is_traced, guard = is_dynamo_compiling, guarded

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_traced():  # Dynamo then sees the original alone.
            return original(*args, **kwargs)
        after = None
        try:
            after = guard(before, *args)
            return original(*args, **kwargs)
        except BaseException as error:
            # From Python 3.11, this leaves the wrapper out of the traceback that the job prints.
            traceback = error.__traceback__
            BaseException.with_traceback(error, traceback and traceback.tb_next)
            del traceback  # It holds this frame.
            raise
        finally:
            if after is not None:
                guard(after)

    # TorchScript reads the original's source, and looks its names up in the wrapper's globals.
    scope = getattr(original, "__globals__", wrapper.__globals__)
    moved = FunctionType(wrapper.__code__, scope, closure=wrapper.__closure__)
    with contextlib.suppress(ValueError):  # A function of C may have none.
        moved.__dict__["__signature__"] = inspect.signature(original)
    return functools.update_wrapper(moved, original)
