"""Wraps a function of torch in place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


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
