"""Notices when a training job stops feeding its GPU, profiles it, and says why.

`register` and `step` are the whole Python interface. Every submodule is internal.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from types import ModuleType

__all__ = ["register", "step"]
__version__ = "0.1.0"


def register() -> None:
    """Enrols this process with the node's daemon. Harmless when there is none, or called twice."""
    if agent := _agent():
        agent.attach()


def step(samples: int | None = None) -> None:
    """Marks the end of a step that handled `samples` items, in a loop that has no optimizer.

    The first call enrols the process. From then on optimizer steps are no longer counted.
    """
    if agent := _agent():
        agent.step(samples)


def _agent() -> ModuleType | None:
    """The process's one agent: the bootstrap's copy if that was loaded, else the installed one."""
    agent = sys.modules.get("_underrun_agent")
    if agent is None and os.environ.get("UNDERRUN_DISABLE", "") in ("", "0"):
        # The bootstrap's copy knows which daemon published it.
        package = "_underrun" if "_underrun.agent" in sys.modules else __name__
        agent = sys.modules["_underrun_agent"] = import_module(f"{package}.agent.runtime")
    return agent
