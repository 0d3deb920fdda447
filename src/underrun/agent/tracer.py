"""Records a trace on the training thread, starting and stopping only where that is safe.

A capture is a generator that the step hook advances, one `yield` for each step.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Generator, Iterator
from time import perf_counter
from typing import Any

from ..protocol import LONG_STEP_S, MAX_EVENTS
from . import cuda, dynamo, evidence, guards, kineto
from .patching import raised_by_the_job
from .recorder import AGENT, Recorder
from .request import Capture

Script = Generator[None, None, None]
ATTEMPTS = 3
MIN_GAP_S = 1.0
"""CUPTI is torn down in the background, and races with a start that follows at once."""
TEARDOWN_S = 0.25
YIELD_TIMEOUT_S = 2.0
MIN_OVERDUE_S = 0.5
_STEP = object()
_JOB_PROFILES = "the job started a profiler of its own"


class Interrupted(Exception):
    """The profiler must stop in the middle of a step."""

    def __init__(self, reason: str, final: bool = False) -> None:
        super().__init__(reason)
        self.final = final
        """No more steps are ours to record, and CUPTI is to be left attached."""


class Tracer:
    def __init__(self, recorder: Recorder, identity: dict[str, Any]) -> None:
        self.guards = guards.Guards(recorder)
        self.session: kineto.Session | None = None
        self.job_is_profiling = False
        self._recorder = recorder
        self._identity = identity
        self._lock = threading.RLock()
        self._capture: Capture | None = None
        self.script: Script | None = None
        self._thread: int | None = None
        self._local = threading.local()
        self._advancing = self._tearing_down = False
        self._gpu_stopped_at = float("-inf")
        self._cpu_allowed_s = self.overdue_at = float("inf")
        """When the step being recorded will have run so long that it should be cut."""

    def begin(self, capture: Capture) -> None:
        """Called on the link's thread."""
        if self.script is not None:
            capture.finish("no trace, as the last one still waits for a step to end")
        else:
            self._capture, self.script = capture, self._run(capture)

    def at_step(self) -> None:
        if not (kineto.in_backward() or cuda.capturing_a_graph()):
            self._advance(None)
        elif (capture := self._capture) and self.session is None and kineto.in_backward():
            self.script = self._capture = None
            capture.finish("no trace, as the job's steps end inside backward, where none can start")

    def interrupt(self, reason: str, final: bool = False) -> None:
        """Stops the profiler now, if it runs on this thread and that is safe."""
        if self.session is None or kineto.in_backward():
            return
        if final or not dynamo.in_an_operator():
            self._advance(Interrupted(reason, final))

    def stand_down(self, reason: str) -> None:
        """Leaves CUPTI at rest, for an exit or for the job's own use of it.

        A teardown ends in the job's next CUDA call. An exit before that call would hang.
        """
        self.interrupt(reason, final=True)
        if self._tearing_down:
            self._tearing_down = False
            time.sleep(max(self._gpu_stopped_at + TEARDOWN_S - perf_counter(), 0))
            cuda.nudge()
            time.sleep(TEARDOWN_S / 5)

    def cut_if_overdue(self) -> None:
        """A thread that only waits records nothing, so its long step may as well be kept."""
        if self.session is None:
            return
        if self.guards.job_profiles:
            self.interrupt(_JOB_PROFILES, final=True)
        elif perf_counter() > self.overdue_at and time.thread_time() > self._cpu_allowed_s:
            self.interrupt("a step ran far longer than usual")

    def yield_to_job(self) -> None:
        """Called on any thread, just before the job's own profiler is prepared."""
        with self._lock:
            self.guards.job_profiles = True
        self.stand_down(_JOB_PROFILES)
        deadline = perf_counter() + YIELD_TIMEOUT_S
        while (session := self.session) and not session.displaced and perf_counter() < deadline:
            self.overdue_at = 0.0
            time.sleep(0.005)
        with self._lock:
            # The training thread may be waiting for this one, so the job's profiler goes ahead.
            if self.session and not self.session.displaced:
                self.session.displace()
            self.job_is_profiling = True

    def open_range(self, key: object, name: str) -> None:
        if (session := self.session) and session.recording and kineto.enabled_here():
            session.open_range(key, name)

    def close_range(self, key: object) -> None:
        if session := self.session:
            session.close_range(key)

    def _advance(self, interruption: Interrupted | None) -> None:
        with self._lock:
            script, capture, recorder = self.script, self._capture, self._recorder
            elsewhere = self.session is not None and self._thread != threading.get_ident()
            held_up = self.session and self.session.displaced and self.job_is_profiling
            if script is None or capture is None or elsewhere or held_up or self._advancing:
                return
            if capture.finished and interruption is None:
                interruption = Interrupted("nobody waits for it", final=self.guards.job_profiles)
            began = recorder.mark()
            self._advancing, going_on = True, False
            try:
                script.throw(interruption) if interruption else next(script)
                going_on = True
            except (StopIteration, Interrupted):
                pass
            except Exception as error:
                capture.notes.append(f"no trace, as the profiler failed: {error!r}")
                if raised_by_the_job(error):
                    raise
            finally:
                capture.pause_s += recorder.charge(AGENT, began)
                self._advancing = False
                if not going_on:
                    self.script = self._capture = None
                    if capture.finished:
                        capture.discard_trace()
                    capture.finish()

    def _run(self, capture: Capture) -> Script:
        for _ in range(ATTEMPTS):
            try:
                yield from self._attempt(capture)
                return
            except Interrupted as interruption:
                reason = str(interruption)
                if capture.steps or interruption.final or capture.finished:
                    break
            yield  # Ranges that were open across the stop must close before the next start.
        capture.notes.append(f"{'cut short' if capture.steps else 'no trace'}, as {reason}")

    def _attempt(self, capture: Capture) -> Script:
        request, recorder, known = capture.request, self._recorder, self.guards
        while recorder.steps < 2:  # The first has no known length, and is rarely like the rest.
            yield
        known.review()
        warm_up = recorder.recent_step_s() < LONG_STEP_S
        one_will_do = request.events < MAX_EVENTS and (
            not warm_up or known.guess_events_per_step() * 2 > request.events
        )
        if not (known.refusal() or known.events_per_step() or one_will_do):
            yield from self._measure_a_step()
            warm_up = True
        while (
            recorder.steps < request.start_step - warm_up
            or perf_counter() < self._gpu_stopped_at + MIN_GAP_S
        ):
            yield
        if refusal := known.refusal():
            capture.notes.append(f"no trace, as {refusal}")
            return
        size = (known.events_per_step() or request.events) * (1.6 if request.stacks else 1)
        steps = max(1, min(request.steps, int(request.events / size)))
        yield from self._record(capture, steps, warm_up)
        if capture.steps == steps < request.steps and request.events >= MAX_EVENTS:
            capture.notes.append(f"cut to fit the limit of {MAX_EVENTS:,} events")

    def _measure_a_step(self) -> Script:
        """Nothing counts events as they are recorded, so one step is recorded only to count."""
        with self._profiling(False, {}) as session:
            session.start({})
            yield from self._one_step()
        factor = guards.GPU_EVENTS_PER_HOST_EVENT if cuda.devices() else 1
        self.guards.note_size(session.count_events() * factor)
        session.release()

    def _record(self, capture: Capture, steps: int, warm_up: bool) -> Script:
        request, recorder = capture.request, self._recorder
        on_gpu = bool(cuda.devices())
        if on_gpu and self.guards.uses_cuda_graphs:
            capture.notes.append("host only, as tracing CUDA graphs on the GPU can crash a job")
        memory = cuda.MemoryHistory() if request.memory and on_gpu else None
        on_gpu = on_gpu and not self.guards.uses_cuda_graphs
        session = None
        try:
            with self._profiling(on_gpu, request.profiler_options()) as session:
                if warm_up:  # Kineto drops the first kernels after it is prepared.
                    yield from self._one_step()
                session.start(evidence.metadata(self._identity, on_gpu))
                capture.first_step, deadline = recorder.steps, perf_counter() + request.duration_s
                while capture.steps < steps and perf_counter() < deadline:
                    number, mark = recorder.steps, session.open_range(_STEP, "unfinished step")
                    yield from self._one_step()
                    session.close_ranges()
                    session.names[mark] = f"ProfilerStep#{number}"
                    capture.steps += 1
        finally:
            if memory:
                capture.memory_snapshot = memory.finish()
            if session and capture.steps and not capture.finished and not session.displaced:
                evidence.save(capture, session, self.guards)
            else:
                capture.discard_trace()
            if session:
                session.release()

    def _one_step(self) -> Script:
        allowed_s = max(4 * self._recorder.recent_step_s(), MIN_OVERDUE_S)
        self.overdue_at = perf_counter() + allowed_s
        self._cpu_allowed_s = time.thread_time() + MIN_OVERDUE_S
        yield
        if self.guards.job_profiles:
            raise Interrupted(_JOB_PROFILES, final=True)

    @contextlib.contextmanager
    def _profiling(self, on_gpu: bool, options: dict[str, bool]) -> Iterator[kineto.Session]:
        self._thread, teardown = threading.get_ident(), True
        if not hasattr(self._local, "watch"):
            self._local.watch = _ThreadWatch(self)
        session = self.session = kineto.Session(on_gpu, options)
        self._recorder.traced = True
        try:
            yield session
        except Interrupted as interruption:
            teardown = not interruption.final
            raise
        finally:
            teardown = teardown and not self.guards.job_profiles
            try:
                session.stop(teardown)
            finally:
                self.session, self.overdue_at = None, float("inf")
                self._recorder.traced = False
                if on_gpu:
                    self._gpu_stopped_at, self._tearing_down = perf_counter(), teardown


class _ThreadWatch:
    """Dies with its thread, on that thread: the last chance to stop the profiler there."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __del__(self) -> None:
        self._tracer.interrupt("the training thread ended", final=True)
