"""Stragglers and hangs, from the ranks of one node or of several."""

import msgspec
import pytest
from analysis.simulated import Job

from underrun.analysis import combine
from underrun.records.analysis import TraceAnalysis
from underrun.records.samples import ProcessUsage

BACKWARD = "torch/autograd/graph.py:9:_engine_run_backward train.py:21:main"
BARRIER = "torch/distributed/distributed_c10d.py:9:barrier train.py:28:main"
LOG = "train.py:50:report train.py:26:main"
QUEUE = "lib/threading.py:9:wait lib/queue.py:9:get train.py:80:fetch train.py:18:main"
SAVE = "torch/serialization.py:9:save train.py:40:store train.py:25:main"
ITEM = "train.py:23:main"
FETCH = "torch/utils/data/dataloader.py:9:__next__ train.py:19:main"


def stalled(process, stalls, trace="healthy"):
    return [
        process(rank, len(stalls), trace).train(2000).train(650, (4, *stall), every=100)
        for rank, stall in enumerate(stalls)
    ]


def hung(process, stacks, world_size=None):
    return [
        process(rank, world_size or len(stacks)).train(3000).hang(stack)
        for rank, stack in enumerate(stacks)
    ]


def through_json(analysis):
    return msgspec.json.decode(msgspec.json.encode(analysis), type=TraceAnalysis)


@pytest.mark.parametrize("trace", ["healthy", None])
@pytest.mark.parametrize(
    ("stalls", "rank", "own", "line"),
    [
        ([(BACKWARD,), (LOG,)], 1, "host", 50),
        ([(SAVE, "checkpoint"), (BARRIER,), (BARRIER,)], 0, "checkpoint", 40),
        ([(ITEM,), (SAVE, "checkpoint")], 1, "checkpoint", 40),
        ([(ITEM,), (ITEM,), (LOG,), (ITEM,)], 2, "host", 50),
    ],
)
def test_an_occasional_straggler_is_named_with_its_own_cause(
    capture, process, stalls, rank, own, line, trace
):
    verdict = capture(*stalled(process, stalls, trace)).verdict
    assert (verdict.cause, verdict.rank) == ("straggler", rank)
    assert verdict.measurements["own_cause"] == own
    assert verdict.location.startswith(f"train.py:{line} ")


def test_a_stall_on_every_rank_is_no_straggler(capture, process):
    verdict = capture(*stalled(process, [(SAVE, "checkpoint")] * 3)).verdict
    assert (verdict.cause, verdict.rank) == ("checkpoint", None)


def test_a_stalled_process_is_named_beside_a_sound_one_that_does_not_wait_for_it(capture, process):
    sound = process(0, 1, "healthy").train(3850)
    saving = process(1, 1, "healthy").train(2000).train(650, (4, SAVE, "checkpoint"), every=100)
    assert capture(sound, saving).verdict.cause == "checkpoint"


@pytest.mark.parametrize("across_nodes", [False, True])
def test_processes_with_a_rank_and_no_group_are_not_compared(capture, process, across_nodes):
    waiting, slow = (
        process(rank, None, "healthy").train(2000).train(650, (seconds, stack), every=100)
        for rank, seconds, stack in ((0, 0, BACKWARD), (1, 4, LOG))
    )
    analysis = (
        combine([capture(waiting), capture(slow)]) if across_nodes else capture(waiting, slow)
    )
    verdict = analysis.verdict
    assert (verdict.cause, verdict.rank, verdict.location) == (
        "host",
        None,
        "train.py:50 in report",
    )
    assert f"Process {slow.pid}" in verdict.summary and "rank" not in verdict.summary.lower()
    assert any(f"Process {waiting.pid}" in warning for warning in analysis.warnings)


def test_ranks_of_several_nodes_combine_from_their_records_alone(capture, process):
    for ranks, trigger, cause in (
        (stalled(process, [(BACKWARD,), (BACKWARD,), (LOG,)]), "slowdown", "straggler"),
        (hung(process, [BACKWARD, BACKWARD, QUEUE]), "hang", "hang"),
    ):
        verdict = combine([through_json(capture(rank, trigger=trigger)) for rank in ranks]).verdict
        assert (verdict.cause, verdict.rank) == (cause, 2)


@pytest.mark.parametrize(
    ("stacks", "rank", "line"),
    [
        ([BARRIER, QUEUE], 1, 80),
        ([LOG, BACKWARD], 0, 50),
        ([BACKWARD, BARRIER], 1, 28),
        ([ITEM, BARRIER, ITEM], 1, 28),
        ([BACKWARD, BARRIER, QUEUE], 2, 80),
        ([BACKWARD, QUEUE, QUEUE], 1, 80),
    ],
)
def test_a_hang_names_the_odd_rank_out_at_the_users_line(capture, process, stacks, rank, line):
    verdict = capture(*hung(process, stacks), trigger="hang").verdict
    assert (verdict.cause, verdict.rank) == ("hang", rank)
    assert verdict.location.startswith(f"train.py:{line} ")


def test_ranks_that_all_wait_point_to_the_other_nodes(capture, process):
    verdict = capture(*hung(process, [BARRIER] * 2, world_size=8), trigger="hang").verdict
    assert (verdict.cause, verdict.rank, verdict.location) == ("hang", None, "train.py:28 in main")
    assert verdict.measurements["absent_ranks"] == 6


def test_a_deadlock_names_the_other_thread(capture, process):
    job = process().train(100).hang(QUEUE)
    job.threads |= {"uploader": "train.py:90:upload lib/threading.py:9:run", "idle": "lib/a.py:1:f"}
    threads = capture(job, trigger="hang").verdict.measurements["threads"]
    assert threads == [["uploader", "train.py:90 in upload"]]


@pytest.mark.parametrize(("stopped", "doing"), [(True, "stopped"), (False, "holding the GIL")])
def test_a_silent_rank_is_the_odd_one_even_without_stacks(capture, process, stopped, doing):
    ranks = hung(process, [BACKWARD] * 3)
    ranks[1].silent, ranks[1].usage = "it is silent", lambda at: ProcessUsage(stopped=stopped)
    analysis = capture(*ranks, trigger="hang")
    assert (analysis.verdict.cause, analysis.verdict.rank) == ("hang", 1)
    assert (analysis.ranks[1].history.hang.silent, analysis.ranks[1].verdict.variant) == (
        True,
        doing,
    )


def test_a_capture_that_was_asked_for_finds_a_hang_too(capture, process):
    assert capture(process().train(100).hang(QUEUE), trigger="manual").verdict.cause == "hang"


def test_waiting_for_a_rank_that_makes_progress_is_no_hang(capture, process):
    waiting, working = process(0, 2).train(100).hang(BARRIER), process(1, 2).train(100)
    assert capture(waiting, working, trigger="manual").verdict.cause != "hang"


@pytest.mark.parametrize(("stall_s", "cause"), [(0.01, "straggler"), (0.2, "input")])
def test_a_steady_straggler_in_the_traces_comes_before_a_lesser_stall_that_all_share(
    capture, process, tmp_path, stall_s, cause
):
    ranks = []
    for number, (compute_us, wait_us) in enumerate([(10_000, 50_000), (60_000, 0)]):
        job = Job(number)
        for _ in job.steps():
            job.sleep(10_000, "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__")
            job.kernel(compute_us)
            job.all_reduce(1000 + wait_us)
            job.sync()
        (trace := tmp_path / f"{number}.json").write_bytes(job.encode())
        ranks.append(process(number, 2, trace).train(2000).train(1200, (stall_s, FETCH, "data")))
    analysis = capture(*ranks)
    assert [rank.verdict.cause for rank in analysis.ranks] == ["input", "input"]
    assert analysis.verdict.cause == cause


@pytest.mark.parametrize(
    ("usual_wait", "slow_lines", "expected"),
    [
        (BARRIER, [BARRIER, LOG], ("straggler", 1, "train.py:50 in report")),
        (ITEM, [ITEM, ITEM], ("communication", None, None)),
    ],
)
def test_a_pause_after_a_gloo_collective_is_told_from_a_wait_on_its_handle(
    capture, process, tmp_path, usual_wait, slow_lines, expected
):
    ranks = []
    for number, line in enumerate(slow_lines):
        job = Job(number)
        for _ in job.steps():
            job.sleep(20_000, "aten::mm", "cpu_op")
            job.sleep(100, "c10d::allreduce_", "cpu_op")
            job.sleep(200_000)
            job.sleep(100, "aten::add_", "cpu_op")
        (trace := tmp_path / f"{number}.json").write_bytes(job.encode())
        ranks.append(process(number, 2, trace).train(2000, (0.003, usual_wait)))
        ranks[-1].train(200, (0.2, line))
    verdict = capture(*ranks).verdict
    assert (verdict.cause, verdict.rank, verdict.location) == expected


def test_the_remark_of_an_older_node_is_kept_once_in_the_jobs_verdict(capture, process):
    ranks = capture(*stalled(process, [(ITEM,), (ITEM,), (LOG,)])).ranks
    stored = msgspec.json.decode(msgspec.json.encode(ranks))
    for rank in stored[:2]:
        del rank["verdict"]["fixes"]
        rank["history"]["remarks"] = [{"summary": "The GPU was too hot.", "advice": "Cool it."}]
    verdict = combine(msgspec.convert(stored, list[TraceAnalysis])).verdict
    assert (verdict.rank, verdict.summary.count("The GPU was too hot.")) == (2, 1)
    assert verdict.advice.count("Cool it.") == 1
