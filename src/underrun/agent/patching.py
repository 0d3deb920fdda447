"""Wraps a function of torch in place, and tells the job's exceptions from our own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
_WHAT_WE_CALL = (
    f"{__package__}.", "torch.autograd.", "torch.cuda.", "torch._utils.", "contextlib.",
    "genericpath.", "json.", "os.", "pickle.", "statistics.", "tempfile.",
)  # fmt: skip


def wrap(owner: object, name: str, around: Function) -> Callable[[], None]:
    """Replaces a function, where there is one, with `around(original, *args, **kwargs)`.

    Returns a function that undoes this, unless somebody else has replaced it since.
    """
    original = getattr(owner, name, None)
    if original is None:
        return lambda: None

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    def unwrap() -> None:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)

    setattr(owner, name, wrapper)
    return unwrap


def raised_by_the_job(error: BaseException) -> bool:
    """A signal handler of the job may run, and raise, in the middle of our code."""
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    module = traceback.tb_frame.f_globals.get("__name__", "") if traceback else __name__
    return not f"{module}.".startswith(_WHAT_WE_CALL)
