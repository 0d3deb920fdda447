"""Keeps the agent's errors away from the job, and lets the job's own exceptions through."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # `typing` is too slow to import in every process.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAX_PROBLEMS = 4
_STANDARD_LIBRARY = (os.path.dirname(os.__file__), "<frozen")
_CALLED_PACKAGES = (__name__.partition(".")[0], "torch")

problems: list[str] = []
"""What has gone wrong in the agent. The daemon shows these in `status`."""


def report(problem: str) -> None:
    if problem[:500] not in problems and len(problems) < MAX_PROBLEMS:
        problems.append(problem[:500])


def warn(misuse: str) -> None:
    """Tells the job's author, once, of a wrong call to `underrun.step`."""
    if not problems:
        print(f"underrun.step: {misuse}", file=sys.stderr)
    report(misuse)


def guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls agent code from the job's thread. If it fails, reports that and returns None."""
    try:
        return function(*arguments)
    except Exception as error:
        if raised_by_the_job(error):
            raise
        report(f"{getattr(function, '__name__', 'a hook')} failed in the agent: {error!r}")
        return None


def raised_by_the_job(error: BaseException) -> bool:
    """A signal handler or another thread of the job may raise in the middle of the agent's code.

    The agent calls only the standard library and torch, so any other frame or class is the job's.
    """
    home = type(error).__module__
    places = [(home, getattr(sys.modules.get(home), "__file__", None) or "<frozen")]
    traceback = error.__traceback__
    while traceback:
        frame, traceback = traceback.tb_frame, traceback.tb_next
        if frame.f_code.co_name.endswith("handler"):  # torch's own, for a worker that has died.
            return True
        places.append((frame.f_globals.get("__name__", ""), frame.f_code.co_filename))
    return home == "__main__" or not all(_is_called(*place) for place in places)


def _is_called(module: str, file: str) -> bool:
    standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return standard or module.partition(".")[0] in _CALLED_PACKAGES
