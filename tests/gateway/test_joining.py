"""The job's capture, from summaries made to order, and what people see of its nodes."""

import gzip

import msgspec
import pytest

from underrun.monitor.join import join_summaries
from underrun.records.analysis import TraceAnalysis
from underrun.records.captures import Capture, CapturedNode, Verdict
from underrun.records.cluster import JoinRequest, NodeSummary
from underrun.records.history import Hang, History
from underrun.records.jobs import Job
from underrun.report.captures import describe_nodes
from underrun.report.html import render

WAITS = Hang("in a collective", waits_for_peers=True)
STUCK = Hang("waiting for a batch", stuck=True)


def joined(hang, failed_ranks, world_size):
    """Rank 0 hangs on `gpu0`, and the capture of `<gpu1>` has failed."""
    capture = Capture("part-0", "alert", "done", "", 0, Job("7", "slurm", "uid:1"), (1,), "gpu0")
    history = History(1, 9, 30, 750, None, (), True, (), hang)
    verdict = Verdict("hang", "No step has ended.", "Look.")
    analysis = TraceAnalysis(
        verdict, (), 0, {}, None, rank=0, world_size=world_size, history=history
    )
    nodes = (
        CapturedNode("http://gpu0", "gpu0", (0,), "part-0"),
        CapturedNode("http://gpu1", "<gpu1>", failed_ranks, "part-1", "its capture failed"),
    )
    summary = gzip.compress(msgspec.json.encode(NodeSummary(capture, analysis)))
    return join_summaries(capture, JoinRequest(None, nodes, {"http://gpu0": summary}))


@pytest.mark.parametrize(
    ("hang", "failed_ranks", "world_size", "named"),
    [
        (WAITS, (1,), 2, (1, "<gpu1>")),
        (WAITS, (1, 2), 3, (None, "<gpu1>")),
        (WAITS, (1,), 3, (None, None)),
        (STUCK, (1,), 2, (None, None)),
    ],
)
def test_a_failed_node_is_blamed_if_all_others_wait(hang, failed_ranks, world_size, named):
    verdict = joined(hang, failed_ranks, world_size)[0].verdict
    assert (verdict.cause, (verdict.rank, verdict.node)) == ("hang", named)


def test_the_terminal_and_the_report_list_the_nodes():
    capture, analysis = joined(WAITS, (1,), 2)
    assert describe_nodes(capture) == [
        "node <gpu1> (rank 1): capture part-1, its capture failed",
        "node gpu0 (rank 0): capture part-0",
    ]
    page = render(analysis, title="Job", capture=capture)
    section = page.partition('<section id="nodes">')[2].partition("</section>")[0]
    assert "1 of 2 gave" in section and "part-1" in section and "<gpu1>" not in page
    assert section.index("&lt;gpu1&gt;") < section.index("gpu0")
