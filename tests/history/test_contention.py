"""When another process on the GPU is the cause, and when the job keeps its own."""

import pytest

from underrun.records.neighbours import Neighbour, NeighbourPoint

EPOCH_S = 1_800_000_000.0
LOADER = "torch/utils/data/dataloader.py:9:__next__ train.py:19:main"
SLOW_DATA = (0.04, LOADER, "data")
SLOW_LINE = (0.04, "train.py:30:log")


def beside(job, percent, since=0, until=1e9, busy=(0.95, 0.99), **who):
    """`busy` is the GPU's utilization without the neighbour and with it."""
    job.gpu = lambda at: (busy[since < at <= until], 2**30, ())
    seconds = (at for at in range(10, int(job.now) + 1) if since < at <= until)
    points = tuple(NeighbourPoint(EPOCH_S + at, percent and percent / 100) for at in seconds)
    return Neighbour(f"GPU-{job.pid}", points, 2**31, **who)


def changed(process, *stall, scale=1, **options):
    """A job whose steps change after 40 s, and the time of that."""
    job = process(**options).train(2000)
    at = job.now
    return job.train(700, *stall, scale=scale), at


@pytest.mark.parametrize("trigger", ["slowdown", "manual"])
@pytest.mark.parametrize("percent", [50, None])
def test_a_neighbour_that_arrives_and_slows_the_steps_is_named(capture, process, trigger, percent):
    job, at = changed(process, scale=2)
    working = beside(job, percent, at, pid=7, name="python", job_id="bob-1", user="bob")
    verdict = capture(job, trigger=trigger, neighbours=(working,)).verdict
    assert (verdict.cause, verdict.variant) == ("contention", "slowed")
    assert [named["pid"] for named in verdict.measurements["neighbours"]] == [7]
    assert verdict.measurements["taken_ratio"] == pytest.approx(0.5, abs=0.05)
    assert [(fix.id, fix.speedup) for fix in verdict.fixes] == [("own_gpu", pytest.approx(2, 0.1))]


def test_one_that_has_always_taken_much_is_named_and_one_that_holds_memory_not(capture, process):
    job = process(trace="healthy").train(2000)
    neighbours = beside(job, 0, pid=6, job_id="a"), beside(job, 45, pid=7, job_id="b")
    verdict = capture(job, trigger="manual", neighbours=neighbours).verdict
    assert (verdict.cause, verdict.variant) == ("contention", "always")
    assert [named["pid"] for named in verdict.measurements["neighbours"]] == [7]
    assert [(fix.id, fix.speedup) for fix in verdict.fixes] == [("own_gpu", None)]


@pytest.mark.parametrize(
    ("percent", "busy"), [(0, 0.99), (10, 0.99), (None, 0.99), (35, 0.6)], ids=str
)
def test_a_steady_neighbour_must_be_known_to_crowd_the_gpu(capture, process, percent, busy):
    job = process().train(2000)
    neighbours = (beside(job, percent, busy=(busy, busy)),)
    assert capture(job, trigger="manual", neighbours=neighbours).verdict.cause != "contention"


def test_one_that_arrives_and_costs_nothing_is_not_blamed(capture, process):
    job, at = changed(process)
    neighbours = (beside(job, 50, at, busy=(0.45, 0.95)),)
    assert capture(job, trigger="manual", neighbours=neighbours).verdict.cause != "contention"


def test_one_that_has_left_is_not_blamed(capture, process):
    job = process().train(1000).train(500, scale=2)
    left_at = job.now
    neighbours = (beside(job.train(300), 50, 30, left_at),)
    assert capture(job, trigger="manual", neighbours=neighbours).verdict.cause != "contention"


@pytest.mark.parametrize(
    ("stall", "percent", "arrives", "busy", "cause"),
    [
        (SLOW_DATA, 10, False, 0.4, "input"),
        (SLOW_DATA, 60, True, 0.95, "input"),
        (SLOW_DATA, 60, False, 0.95, "input"),
        (SLOW_LINE, 18, True, 0.5, "host"),
        (SLOW_LINE, 0, True, 0.3, "host"),
        (SLOW_LINE, None, True, 0.3, "host"),
    ],
)
def test_a_stall_of_the_jobs_own_keeps_its_cause(
    capture, process, stall, percent, arrives, busy, cause
):
    job, at = changed(process, stall)
    neighbour = beside(job, percent, at if arrives else 0)
    job.gpu = lambda now: (0.95 if now <= at else busy, 2**30, ())
    assert capture(job, neighbours=(neighbour,)).verdict.cause == cause


def test_a_gpu_that_a_neighbour_keeps_busy_does_not_overrule_the_trace(capture, process):
    job, _ = changed(process, SLOW_LINE, trace="host")
    assert capture(job, neighbours=(beside(job, 60),)).verdict.cause == "host"


def test_a_hang_beside_a_neighbour_is_a_hang(capture, process):
    job = process().train(2000)
    job.spend(100, "train.py:40:wait")
    verdict = capture(job, trigger="hang", window_s=60, neighbours=(beside(job, 60),)).verdict
    assert verdict.cause == "hang"


def test_the_one_rank_whose_gpu_is_shared_is_named(capture, process):
    ranks = [changed(process, scale=2, rank=rank, world_size=3)[0] for rank in range(3)]
    neighbours = (beside(ranks[1], 50, 50),)
    verdict = capture(*ranks, neighbours=neighbours).verdict
    assert (verdict.cause, verdict.rank) == ("contention", 1)
    assert [fix.id for fix in verdict.fixes] == ["own_gpu"]
