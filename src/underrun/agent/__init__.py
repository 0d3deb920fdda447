"""Runs inside the job, under its interpreter, with only the standard library and torch.

Imports are relative, since the bootstrap loads this package under another name. This module,
`imports` and `failures` load in every Python process of a job; the rest loads with torch.

The agent imports functions by name (`from time import time`), so that it never calls a mock that
the job puts in their place later.
"""

import os
import sys
from _thread import get_ident, start_new_thread  # Before gevent or eventlet can replace them.

from .imports import when_imported

__all__ = ["enrol", "get_ident", "start_new_thread"]


def enrol() -> None:
    """Arranges for the agent to attach once torch is imported."""
    if "KINETO_LOG_LEVEL" not in os.environ:
        # Else each capture prints to the job's stderr. Kineto reads this as torch loads.
        os.putenv("KINETO_LOG_LEVEL", "6")
    when_imported("torch", _attach)


def _attach(_torch: object) -> None:
    from . import runtime

    # The bootstrap's copy and an installed one may both be here. Only the first is used.
    sys.modules.setdefault("_underrun_agent", runtime).attach(late=False)
