"""Records the training thread's Python calls, for `--stacks`, as torch's `with_stack` would.

torch's own tracer is not safe in a job that did not ask for it. It runs on every thread until the
one that started it stops it, and it reads the state of modules and optimizers, raising in the job
if that has an unusual form. This one stays on one thread, and keeps only names and times.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from json import dumps
from os import getpid
from signal import SIGALRM, SIGPROF, SIGVTALRM, getsignal
from threading import get_native_id
from time import time_ns
from types import FrameType
from typing import Any

import torch

from ..protocol import MAX_EVENTS
from .stacks import is_agent

_FIELDS = 4
"""Of each entry: the time, then a file, a line and a name. A return has no name."""
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_ADDRESS = re.compile(r" at 0x[0-9a-f]+>$")


def refusal() -> str | None:
    """Why Python calls may not be recorded on this thread."""
    if sys.version_info < (3, 11):
        return "before Python 3.11, recording them undoes other threads' writes to closures"
    if sys.getprofile() is not None:
        return "the job profiles them itself"
    # A handler that raises in our callback skips the C call that follows, such as a lock's release.
    if any(callable(getsignal(timer)) for timer in (SIGALRM, SIGVTALRM, SIGPROF)):
        return "the job handles a timer's signal, which could then leave a lock held"
    return None


class PythonCalls:
    def __init__(self) -> None:
        self.limit = 2 * MAX_EVENTS * _FIELDS
        """Any thread may set this to 0, and the recording then ends at its next call."""
        self._entries: list[Any] = []  # Flat, since tuples would set off collections in the job.
        self._thread = getpid(), get_native_id()
        self._roots = sorted({f"{path}/" for path in sys.path if path}, reverse=True)
        self._record = self._recorder()

    def start(self) -> None:
        running, frame = [], sys._getframe().f_back
        while frame is not None:
            running.append(frame)
            frame = frame.f_back
        for frame in reversed(running):
            self._record(frame, "call", None)
        self._record(sys._getframe(), "call", None)
        sys.setprofile(self._record)

    def stop(self) -> None:
        self.limit = 0
        if sys.getprofile() is self._record:
            sys.setprofile(None)
        self._record = None  # Else a cycle holds the entries until the job's next full collection.

    def events(self, base_ns: int) -> Iterator[str]:
        """Each call that returned or was running at the end, as an event of the trace."""
        entries = self._entries
        running: list[tuple[int, str | None]] = []
        instances: dict[str, dict[int, int]] = {}
        for at_ns, file, line, name in zip(*[iter(entries)] * _FIELDS):
            if name is not None:
                running.append((at_ns, self._title(file, line, name, instances)))
            elif running:
                yield from self._event(*running.pop(), at_ns, base_ns)
        while running:
            yield from self._event(*running.pop(), entries[-_FIELDS], base_ns)

    def _recorder(self) -> Any:
        entries = self._entries

        def record(frame: FrameType, event: str, function: object) -> None:
            if len(entries) >= self.limit:
                sys.setprofile(None)
            elif event == "c_call":
                entries.extend((time_ns(), frame.f_code.co_filename, None, repr(function)))
            elif event != "call":
                entries.extend((time_ns(), None, None, None))
            elif (code := frame.f_code) is _MODULE_CALL:
                module = frame.f_locals.get("self")
                entries.extend((time_ns(), None, id(module), type(module).__name__))
            else:
                entries.extend((time_ns(), code.co_filename, code.co_firstlineno, code.co_name))

        return record

    def _title(
        self, file: str | None, line: int | None, name: str, instances: dict[str, dict[int, int]]
    ) -> str | None:
        """A built-in function has its caller's file and no line; a module, its id and no file."""
        if file is None:
            known = instances.setdefault(name, {})
            return f"nn.Module: {name}_{known.setdefault(line or 0, len(known))}"
        if is_agent(file):
            return None
        if line is None:
            return _ADDRESS.sub(">", name)
        root = next((root for root in self._roots if file.startswith(root)), "")
        return f"{file[len(root) :]}({line}): {name}"

    def _event(
        self, began_ns: int, title: str | None, ended_ns: int, base_ns: int
    ) -> Iterator[str]:
        if title is not None:
            pid, tid = self._thread
            yield (
                f'\n  {{"ph": "X", "cat": "python_function", "name": {dumps(title)}, '
                f'"pid": {pid}, "tid": {tid}, "ts": {(began_ns - base_ns) / 1000:.3f}, '
                f'"dur": {(ended_ns - began_ns) / 1000:.3f}, "args": {{}}}},'
            )
