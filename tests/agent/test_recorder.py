"""The flight recorder's arithmetic, on a clock that the test moves."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from underrun.agent import recorder as module
from underrun.agent.evaluation import EvaluationDetector
from underrun.agent.recorder import ROW, LoaderTimes, Recorder
from underrun.agent.steps import Iterations
from underrun.protocol import STEP_COLUMNS


class Job:
    def __init__(self):
        self.now = 0.0
        self.recorder = Recorder(lambda: self.now)
        self.evaluation = EvaluationDetector(self.recorder)
        self.training, self.validation = LoaderTimes(0, {}), LoaderTimes(1, {})
        for _ in range(3):
            self.step()

    def fetch(self, loader, seconds=0.25, with_grad=True):
        self.evaluation.note_fetch(loader, with_grad)
        began = self.recorder.mark()
        self.now += seconds
        self.recorder.end_wait(loader, began, None, False)

    def spend(self, phase, seconds, inside=lambda: None):
        began = self.recorder.mark()
        self.now += seconds
        inside()
        self.recorder.charge(phase, began)

    def collect(self, seconds):
        self.now += seconds
        module.gc_total_s[0] += seconds

    def step(self):
        self.fetch(self.training)
        self.now += 1
        self.evaluation.end()
        self.recorder.end_step()
        steps = self.recorder.steps
        rows = ROW.iter_unpack(self.recorder.rows(steps, steps))
        return next((dict(zip(STEP_COLUMNS, row, strict=True)) for row in rows), None)


@pytest.fixture
def job():
    return Job()


def test_nested_phases_are_counted_once(job):
    job.spend("checkpoint", 4, inside=lambda: job.collect(2))
    row = job.step()
    assert (row["duration"], row["checkpoint"], row["gc"], row["data"]) == (7.25, 4, 2, 0.25)


@pytest.mark.parametrize("sign", ["eval", "no_grad"])
def test_evaluation_is_no_part_of_a_step_but_a_checkpoint_in_it_is(job, sign):
    if sign == "eval":
        job.evaluation.note_sign("model")
    job.fetch(job.validation, 10, with_grad=sign == "eval")
    job.spend("checkpoint", 4)
    row = job.step()
    assert (row["duration"], row["evaluation"], row["data"]) == (5.25, 10, 0.25)


def test_many_batches_from_another_loader_are_evaluation(job):
    for _ in range(10):
        job.fetch(job.validation, 1)
    assert job.step()["evaluation"] == 8


def test_a_second_tasks_batches_after_the_training_loaders_are_training(job):
    job.fetch(job.training)
    for _ in range(10):
        job.fetch(job.validation, 1)
    row = job.step()
    assert (row["evaluation"], row["data"], row["loader"]) == (0, 10.5, 1)


def test_training_after_inference_begins_a_new_history(job):
    job.recorder.calls_s.extend([0.1, 0.3, 0.2])
    assert job.recorder.about_work()["latency_s"] == {"p50": 0.2, "p95": 0.3}
    job.recorder.end_inference()
    assert job.recorder.about_work()["work"] == "uncounted"
    assert job.step() is None and job.step()["duration"] == 1.25
    assert job.recorder.about_work().keys() == {"age_s"}
    assert job.recorder.latest_durations(10) == [1.25]


@pytest.mark.parametrize(
    ("updates", "steps"),
    [([1] * 20, 20), ([2] * 20, 22), ([5] * 20, 28), ([1, 1, 2] * 10, 40), ([20] * 5, 100)],
)
def test_a_few_updates_on_every_batch_are_one_iteration(updates, steps):
    iterations, counted = Iterations(), 0
    for on_this_batch in updates:
        counted += 1
        for _ in range(on_this_batch - 1):
            counted += not iterations.goes_on(counted)
    assert counted == steps


def test_a_sign_in_every_step_is_part_of_the_step(job):
    rows = []
    for _ in range(4):
        job.evaluation.note_sign("model")
        job.now += 2
        rows.append(job.step())
    assert [row["duration"] for row in rows[1:]] == [3.25] * 3


def test_accumulating_over_many_batches_of_two_loaders_is_training(job):
    for _ in range(3):
        for _ in range(8):
            job.fetch(job.training)
            job.fetch(job.validation, 0.5)
        row = job.step()
    assert (row["evaluation"], row["data"], row["loader"]) == (0, 6.25, 1)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 40), st.integers(-5, 50), st.integers(0, 10))
def test_the_ring_gives_back_the_steps_that_it_still_holds(extra, first, short_by):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "CAPACITY", 8)
        patch.setattr(module, "BATCH", 4)
        job = Job()
        for _ in range(extra):
            job.step()
        steps, last = job.recorder.steps, job.recorder.steps - short_by
        ends = [row[0] for row in ROW.iter_unpack(job.recorder.rows(first, last))]
    assert ends == [1.25 * n for n in range(max(first, 2, steps - 7), last + 1)]


def test_a_routine_sign_does_not_hide_a_real_pass(job):
    for _ in range(3):
        job.evaluation.note_sign("frozen layer")
        job.step()
    job.evaluation.note_sign("frozen layer")
    job.fetch(job.validation, 10, with_grad=False)
    assert job.step()["evaluation"] == 10


@pytest.mark.parametrize(("steps_apart", "evaluation_s"), [(5, 0), (9, 2)])
def test_passes_a_few_steps_apart_are_part_of_training(job, steps_apart, evaluation_s):
    for _ in range(2):
        job.fetch(job.validation, 2, with_grad=False)
        rows = [job.step() for _ in range(steps_apart)]
    assert rows[0]["evaluation"] == evaluation_s
