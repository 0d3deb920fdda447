"""Tells evaluation passes from training, by the signs that the job gives."""

from __future__ import annotations

from .recorder import LoaderTimes, Recorder

MAX_SIGNS = 4096
ROUTINE_WITHIN_STEPS = 8
"""Steps and not seconds, so that a job's passes count the same way whatever its pace."""
MAX_OCCASIONAL_BATCHES = 2
"""More batches between two steps, from a loader that gave none just before, are evaluation."""


class EvaluationDetector:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._began = 0.0
        self._fed_step: int | None = None
        """The last in which the training loader gave a batch."""
        self._signs: dict[int, tuple[int, bool]] = {}
        """The step in which each source last gave a sign, and whether it does so routinely."""

    def note_fetch(self, loader: LoaderTimes, with_grad: bool) -> None:
        steps, occasional = self._recorder.steps, loader.occasional
        if loader.last_step < steps:
            occasional = 0 if loader.last_step == steps - 1 else 1
        elif occasional:
            occasional += 1
        loader.last_step, loader.occasional = steps, occasional
        if with_grad and not occasional:
            self._fed_step = steps
            if self._recorder.evaluating:
                self.end()
        elif not with_grad or (occasional > MAX_OCCASIONAL_BATCHES and self._is_between_steps()):
            self.note_sign(loader)

    def note_sign(self, source: object) -> None:
        """A sign that keeps coming from one source, like a GAN's `eval()`, is part of training.

        Only the source's id is kept: a class may hold the job's tensors in its closures.
        """
        if self._recorder.calls_s:  # The job does nothing else.
            return
        steps = self._recorder.steps
        last_step, routine = self._signs.get(id(source), (-ROUTINE_WITHIN_STEPS, False))
        if last_step < steps:
            routine = steps - last_step <= ROUTINE_WITHIN_STEPS
            if len(self._signs) > MAX_SIGNS:
                self._signs.clear()
            self._signs[id(source)] = steps, routine
        if not routine and steps > 1 and not self._recorder.evaluating:
            self._began, self._recorder.evaluating = self._recorder.mark(), True

    def end(self) -> None:
        if self._recorder.evaluating:
            self._recorder.evaluating = False
            self._recorder.charge("evaluation", self._began)

    def _is_between_steps(self) -> bool:
        """Batches that follow the training loader's go into its step, as a second task's do."""
        return self._fed_step is not None and self._fed_step < self._recorder.steps
