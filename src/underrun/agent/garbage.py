"""Callbacks for garbage collection that run no Python code.

A signal that arrives during a collection is handled in the next Python code to run. Were that a
callback, Python would discard what the handler raises, and the job would lose its Ctrl-C.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, repeat
from time import perf_counter

from .atomic import calls

Callback = Callable[[str, object], object]


def timer(total_s: list[float]) -> Callback:
    """Keeps the time of all collections in `total_s[0]`."""
    clock, began = calls(perf_counter), deque([perf_counter()], maxlen=1)
    totals = accumulate(map(operator.sub, clock, calls(partial(began.__getitem__, 0))))
    return callback(map(began.append, clock), map(total_s.__setitem__, repeat(0), totals))


def callback(at_start: Iterator[object], at_stop: Iterator[object]) -> Callback:
    """For `gc.callbacks`, which calls it with "start" or "stop". Advances that iterator."""
    phases = {"start": property(partial(next, at_start)), "stop": property(partial(next, at_stop))}
    return partial(getattr, type("Phases", (), phases)())
