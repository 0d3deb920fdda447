"""Runs several C functions with no Python code between them.

Python switches threads, runs signal handlers and (from 3.12) collects garbage only between
bytecodes. A chain of `itertools` objects that one call consumes runs none, so the job cannot see or
interrupt it halfway, unless one of the functions releases the GIL.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, starmap
from typing import Any


def call(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """Calls the function when the iterator is advanced, and yields its result."""
    return starmap(function, [arguments])


def calls(function: Callable[[], Any]) -> Iterator[Any]:
    """Calls the function for each item, without end."""
    return iter(function, object())


def run(*steps: Iterable[Any]) -> None:
    deque(chain(*steps), maxlen=0)
