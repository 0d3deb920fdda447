"""One run of torch's profiler. Every private name that this takes is used here and nowhere else.

We make the three calls that `torch.profiler.profile` makes, since its own way can kill a job:

- `record_function` ranges are left out (`USER_SCOPE`). One that is open across a stop, as an
  asynchronous collective's is, writes to freed memory when it closes. We open a stand-in for
  each Python range, and close all stand-ins before we stop.
- It synchronizes the current device, which may make a context on a GPU that the job never used.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import re
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.autograd.profiler as autograd_profiler

from . import cuda, garbage
from .patching import Function, wrap

_C = torch._C._autograd
_STAND_IN = re.compile(rb'"cat": "cpu_op",(\s*)"name": "underrun#(\d+)"')
_MAX_NAME_LENGTH = 500
_CLOCK_JUMP_S = 0.05


def missing_feature() -> str | None:
    """The first thing that a safe capture needs and this torch lacks."""
    needs = {
        "_C._autograd._prepare_profiler", "_C._autograd._enable_profiler",
        "_C._autograd._disable_profiler", "_C._profiler._RecordFunctionFast",
        "_C._profiler.RecordScope.USER_SCOPE", "_C._current_graph_task_id",
        "autograd.profiler._prepare_profiler", "autograd.profiler.profile.config",
    }  # fmt: skip
    for name in sorted(needs):
        found = torch
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is None:
            return f"torch.{name}"
    return None if torch.autograd.kineto_available() else "Kineto"


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def enabled_here() -> bool:
    """Whether any profiler is recording this thread."""
    return bool(torch.autograd._profiler_enabled())


def autograd_nodes() -> int:
    """How many autograd nodes this thread has made: the only live hint of a step's size."""
    return int(getattr(_C, "_get_sequence_nr", int)())


class Session:
    """Prepared when made. Must be started and stopped on one thread, outside backward."""

    def __init__(self, on_gpu: bool, options: dict[str, bool]) -> None:
        profile = autograd_profiler.profile(
            use_kineto=True, use_device="cuda" if on_gpu else None, **options
        )
        self.on_gpu = on_gpu
        self.recording = self.displaced = False
        self.names: list[str] = []
        self._options = options
        self._arguments = (profile.config(), profile.kineto_activities)
        self._open: dict[object, Any] = {}
        self._result: Any = None
        self._clock_offset_s = time.time() - time.perf_counter()
        self._patches = contextlib.ExitStack()
        _C._prepare_profiler(*self._arguments)

    def start(self, metadata: dict[str, object]) -> None:
        self._enable()
        self.recording = True
        for name, around in (("__enter__", self._entering), ("__exit__", self._leaving)):
            self._patches.callback(wrap(autograd_profiler.record_function, name, around))
        collection = self._stand_in("underrun::gc")
        leave = partial(collection.__exit__, None, None, None)
        marker = garbage.callback(garbage.calls(collection.__enter__), garbage.calls(leave))
        gc.callbacks.append(marker)
        self._patches.callback(_forget_gc_callback, marker)
        flags = {name: 1 for name, wanted in self._options.items() if wanted}
        for name, value in {**flags, **metadata}.items():
            torch.autograd._add_metadata_json(name, json.dumps(value))

    def open_range(self, key: object, name: str) -> int:
        """Opens a stand-in, and returns the index of its name."""
        self.close_range(key)
        self._open[key] = self._stand_in(name)
        self._open[key].__enter__()
        return len(self.names) - 1

    def close_range(self, key: object) -> None:
        if (stand_in := self._open.pop(key, None)) is not None:
            stand_in.__exit__(None, None, None)

    def close_ranges(self) -> None:
        for key in reversed(list(self._open)):
            self.close_range(key)

    def displace(self) -> None:
        """Ends Kineto's trace from another thread, so that the job's can begin."""
        self.displaced = True
        if not enabled_here():
            self._enable()
            with _cupti_teardown(False):
                _C._disable_profiler()

    def stop(self, teardown: bool) -> None:
        if self.displaced:
            _C._prepare_profiler(*self._arguments)  # Stopping with no trace would crash.
        if not self.recording:
            self.start({})
        self.recording = False
        self._patches.close()
        self.close_ranges()
        try:
            if self.on_gpu:
                cuda.synchronize()
        finally:
            with _cupti_teardown(teardown) if self.on_gpu else contextlib.nullcontext():
                self._result = _C._disable_profiler()

    def clock_has_jumped(self) -> bool:
        """Kineto maps its ticks to the wall clock by a line through the start and the stop."""
        return abs(time.time() - time.perf_counter() - self._clock_offset_s) > _CLOCK_JUMP_S

    def count_events(self) -> int:
        return len(self._result.events())

    def save(self, path: str) -> None:
        self._result.save(path)

    def release(self) -> None:
        self._result = None

    def _enable(self) -> None:
        scopes = dict(torch._C._profiler.RecordScope.__members__)
        del scopes["USER_SCOPE"]
        _C._enable_profiler(*self._arguments, set(scopes.values()))

    def _stand_in(self, name: str) -> Any:
        """It does nothing on a thread that is not profiled."""
        self.names.append(name)
        return torch._C._profiler._RecordFunctionFast(f"underrun#{len(self.names) - 1}")

    def _entering(self, original: Function, annotation: Any, /, *_: Any) -> Any:
        if not torch.compiler.is_compiling() and self.recording and enabled_here():
            self.open_range(id(annotation), str(annotation.name))
        return original(annotation)

    def _leaving(self, original: Function, annotation: Any, /, *error: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.close_range(id(annotation))
        return original(annotation, *error)


def _forget_gc_callback(callback: garbage.Callback) -> None:
    gc.callbacks[:] = [other for other in gc.callbacks if other is not callback]


def name_ranges(trace: bytes, names: list[str]) -> bytes:
    """Turns the stand-ins in a piece of a trace into the annotations that they stand for."""

    def annotation(match: re.Match[bytes]) -> bytes:
        name = json.dumps(names[int(match[2])][:_MAX_NAME_LENGTH]).encode()
        return b'"cat": "user_annotation",' + match[1] + b'"name": ' + name

    return _STAND_IN.sub(annotation, trace)


@contextlib.contextmanager
def _cupti_teardown(wanted: bool) -> Iterator[None]:
    """Left attached, CUPTI slows every later launch. The job's own setting is respected.

    Kineto reads the variable again after the teardown. Finding it gone, it subscribes to CUPTI's
    callbacks at once instead of at the next trace, and `tests/gpu` shows that launches recover.
    """
    ours = "TEARDOWN_CUPTI" not in os.environ
    if ours:
        os.putenv("TEARDOWN_CUPTI", "1" if wanted and cuda.version() >= (12, 6) else "0")
    try:
        yield
    finally:
        if ours:
            os.unsetenv("TEARDOWN_CUPTI")
