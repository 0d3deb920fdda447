"""What a recording says of how its job is set up, and the advice that follows."""

import pytest
from msgspec.structs import replace

from underrun.records.facts import JobFacts, OptimizerFacts

GIB = 2**30
TRAIN = "transformers/trainer.py:9:train train.py:30:main"
SAVE = "torch/serialization.py:9:save"


def told(job, **facts):
    recording = job.recording
    job.recording = lambda: replace(recording(), facts=JobFacts(**facts))
    return job


def fix_ids(analysis):
    return [fix.id for fix in analysis.verdict.fixes]


@pytest.mark.parametrize(
    ("saver", "by_itself"),
    [("transformers/trainer.py:9:_save_checkpoint", False), ("train.py:9:on_step_end", True)],
)
def test_the_stacks_tell_the_framework_and_who_saves(capture, process, saver, by_itself):
    job = process().train(2000).train(650, (4, f"{SAVE} {saver} {TRAIN}", "checkpoint"), every=100)
    facts = capture(job).facts
    assert (facts.frameworks, facts.saves_by_itself) == (("trainer",), by_itself)


def test_a_framework_that_the_job_has_left_no_longer_counts(capture, process):
    job = process().train(100, (0.1, TRAIN)).train(4000)
    files = ("/env/site-packages/transformers/trainer.py",)
    assert capture(told(job, step_files=files)).facts.frameworks == ()


def test_a_library_that_no_sample_caught_is_known_from_the_optimizers_call(capture, process):
    job = told(process().train(2000), step_files=("/src/deepspeed/runtime/engine.py",))
    facts = capture(job).facts
    assert (facts.frameworks, facts.step_files) == (("deepspeed",), ())


def test_what_the_agent_knows_rules_out_a_fix_for_the_trace(capture, process):
    job = process(trace="healthy").train(2000)
    assert fix_ids(capture(job, trigger="manual")) == ["mixed_precision", "tf32"]
    assert fix_ids(capture(told(job, tf32_matmul=True), trigger="manual")) == ["mixed_precision"]


def test_a_job_that_has_not_stepped_is_not_told_to_use_a_larger_batch(capture, process):
    job = process()
    job.spend(100, "train.py:5:prepare")
    job.gpu = lambda at: (0.0, GIB, ())
    analysis = capture(job, trigger="manual")
    assert analysis.history.utilization_ratio == 0
    assert "larger_batch" not in fix_ids(analysis)


def test_facts_that_a_job_made_up_are_cut_down_and_printable(capture, process):
    optimizers = (OptimizerFacts("\x1b[2J" + "x" * 10_000),) * 1000
    facts = capture(told(process().train(2000), optimizers=optimizers, cpus=-1e300)).facts
    assert len(facts.optimizers) < 100 and facts.cpus is None
    assert all(one.name.isprintable() and len(one.name) < 200 for one in facts.optimizers)
