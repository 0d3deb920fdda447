"""One run of torch's profiler. Every private name that this takes is used here and nowhere else.

We make the three calls that `torch.profiler.profile` makes, since its own way can kill a job:

- `record_function` ranges are left out (`USER_SCOPE`). One that is open across a stop, as an
  asynchronous collective's is, writes to freed memory when it closes. We open a stand-in for
  each Python range, and close all stand-ins before we stop.
- It synchronizes the current device, which may make a context on a GPU that the job never used.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import re
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import partial
from json import dumps
from time import perf_counter, time
from typing import Any

import torch
from torch.autograd import DeviceType, _add_metadata_json, _profiler_enabled
from torch.autograd.profiler import profile, record_function

from . import atomic, cuda, garbage, get_ident, thread_pool
from .patching import Before, Patch
from .python_calls import PythonCalls
from .request import Options

_C = torch._C._autograd
_STAND_IN = re.compile(rb'"cat": "cpu_op",(\s*)"name": "underrun#(\d+)"')
_LAUNCH = re.compile(r"cu(?:da)?(?:(Graph)Launch|Launch\w*Kernel)")
_MOST_LOST = 0.1
"""Of the launches. A sound trace loses a few kernels at its edges."""
_MAX_NAME_LENGTH = 500
_CLOCK_JUMP_S = 0.05
_ERRORS_ONLY = 2


def missing_feature() -> str | None:
    """The first thing that a safe capture needs and this torch lacks."""
    needs = {
        "_C._autograd._prepare_profiler", "_C._autograd._enable_profiler",
        "_C._autograd._disable_profiler", "_C._autograd._ProfilerResult.experimental_event_tree",
        "_C._profiler._RecordFunctionFast", "_C._profiler.RecordScope.USER_SCOPE",
        "_C._current_graph_task_id", "autograd.profiler._prepare_profiler",
    }  # fmt: skip
    for name in sorted(needs):
        found = torch
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is None:
            return f"torch.{name}"
    return None if _C.kineto_available() else "Kineto"


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def enabled_here() -> bool:
    """Whether any profiler is recording this thread."""
    return bool(_profiler_enabled())


def autograd_nodes() -> int:
    """How many autograd nodes this thread has made: the only live hint of a step's size."""
    return int(getattr(_C, "_get_sequence_nr", int)())


class _State(Enum):
    """Whether it is recording is asked of the profiler itself."""

    NEW, PREPARED, STOPPING, STOPPED = range(4)


class Session:
    """Must be prepared, started and stopped on one thread, outside backward.

    A signal handler of the job may raise between any two lines here. So each change is noted
    before it is made, and `stop` undoes whatever has been done, however
    often it is called.
    """

    def __init__(self, on_gpu: bool, options: Options) -> None:
        settings = profile(
            use_kineto=True,
            use_device="cuda" if on_gpu else None,
            record_shapes=options.shapes,
            profile_memory=options.memory,
        )
        self.thread = get_ident()
        self.on_gpu, self.options = on_gpu, options
        self.recording = self.displaced = False
        self.names: list[str] = []
        self.queue_wait_s = 0.0
        """How long the stop waited for the GPU to finish the job's queued work."""
        self.python_calls = PythonCalls() if options.stacks else None
        self._arguments = (settings.config(), settings.kineto_activities)
        self._state = _State.NEW
        self._result: Any = None
        self._undo: list[Callable[[], object]] = []
        self._open: dict[object, Any] = {}
        self._clock_offset_s = time() - perf_counter()

    def prepare(self) -> None:
        """A second call would cancel the first, so whether this one ran must never be in doubt."""
        noting = atomic.call(setattr, self, "_state", _State.PREPARED)
        atomic.run(atomic.call(_C._prepare_profiler, *self._arguments), noting)

    def start(self, metadata: dict[str, object]) -> None:
        if self.options.memory:
            self._silence_warnings()
        self._enable()
        self.recording = True
        self.patch(record_function, "__enter__", self._entering)
        self.patch(record_function, "__exit__", self._leaving)
        self._mark_collections()
        for name, value in {**self.options.as_metadata(), **metadata}.items():
            _add_metadata_json(name, dumps(value))
        if self.python_calls:
            self.on_stop(self.python_calls.stop)
            self.python_calls.start()

    def on_stop(self, undo: Callable[[], object]) -> None:
        """`undo` must be harmless if it is called twice, or before there is anything to undo."""
        self._undo.append(undo)

    def patch(self, owner: object, name: str, before: Before) -> None:
        patch = Patch(owner, name, before)
        self.on_stop(patch.undo)
        patch.apply()

    def undo_patches(self) -> None:
        self.recording = False
        for undo in reversed(self._undo):
            undo()

    def open_range(self, key: object, name: str) -> int:
        """Opens a stand-in, and returns the index of its name."""
        self.close_range(key)
        self._open.setdefault(key, self._stand_in(name)).__enter__()
        return len(self.names) - 1

    def close_range(self, key: object) -> None:
        """A stand-in closes as it is freed. It is never in a local, which a traceback may keep."""
        self._open.pop(key, None)

    def close_ranges(self) -> None:
        while self._open:
            self._open.popitem()

    def displace(self) -> None:
        """Ends Kineto's trace from another thread, so that the job's can begin."""
        self.displaced = True
        if not enabled_here():
            self._enable()
            with _cupti_teardown(False):
                _C._disable_profiler()

    def stop(self, teardown: bool, may_wait: Callable[[], bool]) -> None:
        self.recording = False
        self.close_ranges()
        if self.python_calls:
            self.python_calls.stop()
        try:
            if self._state is _State.STOPPING and not enabled_here():
                self._state = _State.STOPPED
            if self._state not in (_State.NEW, _State.STOPPED):
                self._disable(teardown, may_wait)
        finally:
            self.undo_patches()

    def left_a_range_open(self) -> bool | None:
        """The profiler gives a range that has no end the end of the stand-in around it."""
        if self._result is None:
            return None
        parents = self._result.experimental_event_tree()
        while parents:
            parent = parents.pop()
            if parent.name.startswith("underrun#") and (children := parent.children):
                if children[-1].end_time_ns == parent.end_time_ns:
                    return True
                parents += children
        return False

    def clock_has_jumped(self) -> bool:
        """Kineto maps its ticks to the wall clock by a line through the start and the stop."""
        return abs(time() - perf_counter() - self._clock_offset_s) > _CLOCK_JUMP_S

    def count_events(self) -> int:
        return len(self._result.events())

    def lacks_kernels(self) -> bool:
        return lacks_kernels(self._result.events())

    def save(self, path: str) -> None:
        self._result.save(os.fsencode(path))

    def release(self) -> None:
        """Frees the events, and with them the profiler's weak references to the job's tensors."""
        self._result = None
        self._undo.clear()

    def _enable(self) -> None:
        scopes = dict(torch._C._profiler.RecordScope.__members__)
        del scopes["USER_SCOPE"]
        _C._enable_profiler(*self._arguments, set(scopes.values()))

    def _disable(self, teardown: bool, may_wait: Callable[[], bool]) -> None:
        """Only a running profiler can be stopped, and only with a trace prepared."""
        if self.displaced and self._state is _State.PREPARED:
            self.prepare()
        if not enabled_here():
            self._enable()
        try:
            self._silence_warnings()
            thread_pool.wait_until_idle()
            if self.on_gpu and may_wait():
                self.queue_wait_s += cuda.synchronize()
        finally:
            with _cupti_teardown(teardown) if self.on_gpu else contextlib.nullcontext():
                self._state = _State.STOPPING
                self._result = _C._disable_profiler()
                self._state = _State.STOPPED

    def _stand_in(self, name: str) -> Any:
        """It does nothing on a thread that is not profiled."""
        self.names.append(name)
        return torch._C._profiler._RecordFunctionFast(f"underrun#{len(self.names) - 1}")

    def _entering(self, annotation: Any, *_: object) -> None:
        if self.recording and get_ident() == self.thread:
            self.open_range(id(annotation), str(annotation.name))

    def _leaving(self, annotation: object, *_: object) -> None:
        self.close_range(id(annotation))

    def _mark_collections(self) -> None:
        """Each collection gets a new stand-in, made and dropped with no Python code."""
        self.names.append("underrun::gc")
        name = f"underrun#{len(self.names) - 1}"
        fresh = atomic.calls(partial(torch._C._profiler._RecordFunctionFast, name))
        kept = map(partial(self._open.setdefault, "gc"), fresh)
        entered = map(torch._C._profiler._RecordFunctionFast.__enter__, kept)
        marker = garbage.callback(entered, atomic.calls(partial(self._open.pop, "gc", None)))

        def forget() -> None:
            gc.callbacks[:] = [other for other in gc.callbacks if other is not marker]

        self.on_stop(forget)
        gc.callbacks.append(marker)

    def _silence_warnings(self) -> None:
        """torch warns on the job's stderr of blocks older than the trace, and of open ranges."""
        library = os.path.join(os.path.dirname(torch.__file__), "lib", "libc10.so")
        with contextlib.suppress(OSError, ValueError):  # A build that logs through glog.
            level = ctypes.c_int.in_dll(ctypes.CDLL(library), "FLAGS_caffe2_log_level")
            self.on_stop(partial(setattr, level, "value", level.value))
            level.value = max(level.value, _ERRORS_ONLY)


def lacks_kernels(events: Iterable[Any]) -> bool:
    """A launch shares its correlation id with its work. One graph may hold most of a step's."""
    ran: set[int] = set()
    launches: dict[str | None, set[int]] = {}
    for event in events:
        if event.device_type() == DeviceType.CUDA:
            ran.add(event.correlation_id())
        elif launch := _LAUNCH.match(event.name()):
            launches.setdefault(launch[1], set()).add(event.correlation_id())
    return not ran or any(len(ids - ran) > _MOST_LOST * len(ids) for ids in launches.values())


def name_ranges(trace: bytes, names: list[str]) -> bytes:
    """Turns the stand-ins in a piece of a trace into the annotations that they stand for."""

    def annotation(match: re.Match[bytes]) -> bytes:
        name = dumps(names[int(match[2])][:_MAX_NAME_LENGTH]).encode()
        return b'"cat": "user_annotation",' + match[1] + b'"name": ' + name

    return _STAND_IN.sub(annotation, trace)


@contextlib.contextmanager
def _cupti_teardown(wanted: bool) -> Iterator[None]:
    """Left attached, CUPTI slows every later launch. The job's own setting is respected.

    Kineto reads the variable again after the teardown. Finding it gone, it subscribes to CUPTI's
    callbacks at once instead of at the next trace, and `tests/gpu` shows that launches recover.
    """
    ours = "TEARDOWN_CUPTI" not in os.environ
    try:
        if ours:
            os.putenv("TEARDOWN_CUPTI", "1" if wanted and cuda.version() >= (12, 6) else "0")
        yield
    finally:
        if ours:
            os.unsetenv("TEARDOWN_CUPTI")
