"""Gets the training thread's attention in a step that runs on with no hook of ours in it."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable

import torch

from .failures import guarded
from .patching import After, Patch

_python = ctypes.PyDLL(None)


class Reminder:
    """Has another thread call `check` soon. It is driven from the agent's thread."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._queued = False
        self._module_calls: Patch | None = None
        self._compiling = 0

    def remind(self, thread: int) -> None:
        if thread != threading.main_thread().ident:
            if self._module_calls is None and not self._compiling:
                self._module_calls = Patch(torch.nn.Module, "__call__", self._calling)
                self._module_calls.apply()
        elif not self._queued:
            # Python runs this between two bytecodes of the main thread. Unlike a ctypes callback,
            # `PyObject_IsTrue` passes on what a signal handler raises meanwhile.
            self._queued = True
            if _python.Py_AddPendingCall(_python.PyObject_IsTrue, ctypes.py_object(self)):
                self._queued = False

    def cancel(self) -> None:
        patch, self._module_calls = self._module_calls, None
        if patch is not None:
            patch.undo()

    def __bool__(self) -> bool:
        try:
            guarded(self._check)
        finally:
            # Not sooner: under a tracer, Python 3.11 loops for ever if a call is queued during one.
            self._queued = False
        return False

    def _calling(self, *_: object) -> None:
        self._check()

    def before_compile(self) -> After:
        """Code that was compiled with the wrapper in place would be compiled again without it."""
        self._compiling += 1
        self.cancel()
        return self._compiled

    def _compiled(self) -> None:
        self._compiling -= 1
