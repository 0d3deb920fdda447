"""Runs inside the job, under its interpreter, with only the standard library and torch.

Imports are relative, since the bootstrap loads this package under another name. This module and
`imports` load in every Python process of a job; the rest loads only when it is needed.
"""

import os
import sys

from .imports import when_imported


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
