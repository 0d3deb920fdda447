"""Turns the recorder's rows into what the daemon is told. Runs on the agent's thread."""

from __future__ import annotations

import contextlib
from base64 import b64encode
from bisect import bisect_left
from os import read
from random import Random
from threading import main_thread
from time import perf_counter, time
from typing import Any

from ..frames import is_library
from ..protocol import PHASES, STEP_BUCKETS_S, STEP_COLUMNS, Message
from . import facts, notebooks, stacks, switching
from .descriptors import Descriptor
from .gil import GilWatch
from .recorder import ROW, Recorder
from .workers import Workers

SAMPLE_PERIOD_S = 0.2
DENSE_SAMPLE_PERIOD_S = 0.05
DENSE_FOR_S = 10.0
"""After this long in one step, dense samples would only push the history out."""
RECENT_STEPS = 200
CHECKPOINT_PROGRESS_BYTES = 4096
"""Written in a second. More than a log line."""


class Reporter:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._sampler = stacks.Sampler()
        self._gil, self._workers = GilWatch(), Workers()
        self._jitter = Random()  # The job's own random state is not ours to advance.
        self._sampled_at = self._moved_at = perf_counter()
        self._usual_step_s = float("inf")
        self._steps = 0
        self._step_seconds = 0.0
        self._buckets = [0] * (len(STEP_BUCKETS_S) + 1)
        self._phase_seconds = [0.0] * len(PHASES)
        self._written_bytes = 0

    def sample(self, dense: bool) -> float:
        """Samples the training thread and what it waits for, and returns the time to the next."""
        recorder, now = self._recorder, perf_counter()
        weight_s, self._sampled_at = now - self._sampled_at, now
        waited_s = weight_s if recorder.phase == "data" else 0.0
        moved = self._sampler.sample(self._training_thread(), now, weight_s, self._phase())
        # In a step a moving stack proves nothing: it may be polling for what never comes.
        if moved and (recorder.phase or self._recorder.evaluating) and recorder.phase != "data":
            self._moved_at = now
        self._gil.sample(self._training_thread(), now, weight_s)
        if waited_s and self._sampler.is_fetching():
            switching.wait_a_moment(self._jitter)
            self._sampler.retake(self._training_thread())
        self._workers.poll(list(recorder.loaders.values()), now, waited_s)
        overdue = 0 < now - recorder.step_ended_at - 2 * self._usual_step_s < DENSE_FOR_S
        period_s = DENSE_SAMPLE_PERIOD_S if dense or overdue else SAMPLE_PERIOD_S
        return period_s * self._jitter.uniform(0.5, 1.5)  # Or we could beat with the steps.

    def progress(self) -> Message:
        """The fields of `records.snapshot.Progress`."""
        recorder = self._recorder
        self._add_new_steps()
        if recorder.phase == "checkpoint":
            self._notice_writes()
        recent = sorted(recorder.latest_durations(RECENT_STEPS))
        quantiles = {f"p{q}": recent[len(recent) * q // 100] for q in (50, 90, 99) if recent}
        self._usual_step_s = quantiles.get("p50", self._usual_step_s)
        return {
            "steps": self._steps,
            "step_seconds": self._step_seconds,
            "step_buckets": self._buckets,
            "step_quantiles_s": quantiles,
            "recent_step_s": recorder.recent_step_s() or None,
            "phase_seconds": dict(zip(PHASES, self._phase_seconds)),
            "samples": recorder.samples,
            "worker_copied_bytes": self._workers.copied_bytes(),
            "evaluating": self._recorder.evaluating,
            **recorder.about_work(),
            **self._ages(),
        }

    def recording(self) -> Message:
        """The fields of `records.recording.Recording` that the recorder and the stacks give."""
        recorder, training = self._recorder, self._training_thread()
        table: dict[stacks.Stack, int] = {}
        frames: dict[stacks.Frame, int] = {}

        def index(stack: stacks.Stack) -> int:
            return table.setdefault(stack, len(table))

        steps = recorder.steps
        recording: dict[str, Any] = {
            "taken_at": time(),
            "now_s": perf_counter(),
            "step_count": steps,
            "steps": b64encode(recorder.rows(1, steps)).decode(),
            "step_columns": STEP_COLUMNS,
            "phase": self._phase(),
            "facts": facts.gather(),
            **recorder.about_work(),
            "loaders": [
                {
                    **loader.facts,
                    "stack": index(loader.facts["stack"]),
                    "rows": (rows := loader.facts.get("rows")) and (*rows[:2], index(rows[2])),
                    "batches": loader.batches,
                    "restarts": loader.restarts,
                    "wait_s": loader.wait_s,
                }
                for loader in list(recorder.loaders.values())
            ],
            "sites": {phase: index(stack) for phase, stack in list(recorder.sites.items())},
            "samples": [(*s[:2], index(s.stack), s.phase) for s in self._sampler.samples],
            "worker_samples": [(*s[:2], index(s.stack), *s[3:]) for s in self._workers.samples],
            "gil_samples": [(*s[:2], index(s.stack), *s[3:]) for s in self._gil.samples],
            "threads": [
                {"name": name, "training": ident == training, "stack": index(stack)}
                for ident, name, stack in stacks.all_threads()
            ],
            **self._ages(),
        }
        recording["stacks"] = [[frames.setdefault(f, len(frames)) for f in s] for s in table]
        cells = notebooks.cell_names()
        recording["frames"] = [(cells.get(f[0], f[0]), *f[1:], is_library(f[0])) for f in frames]
        return recording

    def close(self) -> None:
        self._workers.close()

    def _add_new_steps(self) -> None:
        last = self._recorder.steps
        rows = list(ROW.iter_unpack(self._recorder.rows(self._steps + 1, last)))
        self._steps = last
        if rows:
            _, durations, *phases = zip(*rows)
            self._step_seconds += sum(durations)
            self._phase_seconds = [a + sum(b) for a, b in zip(self._phase_seconds, phases)]
            for duration in durations:
                self._buckets[bisect_left(STEP_BUCKETS_S, duration)] += 1

    def _notice_writes(self) -> None:
        try:
            with contextlib.closing(Descriptor.of_file("/proc/self/io")) as counters:
                written = int(read(counters.number(), 4096).split(b"wchar:")[1].split()[0])
        except (OSError, IndexError):
            return
        if written - self._written_bytes > CHECKPOINT_PROGRESS_BYTES:
            self._moved_at = perf_counter()
        self._written_bytes = written

    def _ages(self) -> Message:
        recorder = self._recorder
        stepped_at = recorder.step_ended_at
        progressed_at = max(stepped_at, recorder.progressed_at, self._moved_at)
        now = perf_counter()
        ages = {"step_age_s": now - stepped_at, "stalled_s": now - progressed_at}
        return ages if recorder.steps else {}

    def _phase(self) -> str | None:
        phase = self._recorder.phase
        return "evaluation" if self._recorder.evaluating and phase in (None, "data") else phase

    def _training_thread(self) -> int:
        return self._recorder.thread or main_thread().ident or 0
