"""Keeps the daemon's resident memory from creeping up with every burst of work."""

import asyncio
import contextlib
import ctypes
import gc
from typing import NoReturn

TRIM_PERIOD_S = 60.0
_M_ARENA_MAX = -8


def prepare() -> None:
    """Call before any thread starts, and once the imports are done."""
    gc.collect()
    gc.freeze()  # So that later collections need not look through the modules.
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


async def keep_trimming() -> NoReturn:
    """Ended connections leave cycles that Python is slow to collect, and glibc keeps the holes."""
    while True:
        gc.collect()
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        await asyncio.sleep(TRIM_PERIOD_S)
