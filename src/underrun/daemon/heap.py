"""Keeps the daemon's resident memory from creeping up with every burst of work."""

import contextlib
import ctypes
import gc

_M_ARENA_MAX = -8


def settle() -> None:
    """Call before any thread starts, and once the imports are done."""
    gc.collect()
    gc.freeze()  # So that `give_back` need not look through the modules.
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Ended connections leave cycles that Python is slow to collect, and glibc keeps the holes."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
