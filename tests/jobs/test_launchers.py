import asyncio
import os
import re
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from underrun.jobs import JobResolver, owner_of
from underrun.protocol import CLAIMS

ONE_NODE = {
    "TORCHELASTIC_RUN_ID": "none",
    "MASTER_ADDR": "node1",
    "MASTER_PORT": "29500",
    "WORLD_SIZE": "2",
    "LOCAL_WORLD_SIZE": "2",
}
TWO_NODES = ONE_NODE | {"WORLD_SIZE": "4"}
RANKS = """
import multiprocessing, os, sys, time

def rank():
    os.write(1, b"%d\\n" % os.getpid())
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)

if __name__ == "__main__":
    for _ in range(2):
        multiprocessing.get_context(sys.argv[2]).Process(target=rank).start()
"""


def test_unrelated_processes_are_jobs_of_their_own(node, other_node):
    shell = node.start(name="bash")
    jobs = [node.job(node.start(parent=shell)) for _ in range(2)]
    jobs.append(other_node.job(other_node.start(parent=other_node.start(name="bash"))))
    assert len({job.id for job in jobs}) == 3
    assert {(job.kind, job.user) for job in jobs} == {("process", "uid70001")}


def test_one_underrun_run_is_one_job(node):
    jobs = [node.job(node.start(), UNDERRUN_RUN_ID=run) for run in ("a1", "a1", "b2")]
    assert jobs[0] == jobs[1] != jobs[2]
    assert jobs[0].kind == "launcher"


@pytest.mark.parametrize("launcher", [["python", "/bin/torchrun"], ["python", "/bin/accelerate"]])
def test_runs_with_the_same_rendezvous_on_one_node_are_told_apart(node, launcher):
    first, second = (node.start(command=launcher) for _ in range(2))
    jobs = [node.job(node.start(parent=parent), **ONE_NODE) for parent in (first, first, second)]
    assert jobs[0] == jobs[1] != jobs[2]


def test_torchrun_is_found_through_a_wrapper_and_without_claims(node):
    launcher = node.start(command=["python", "-u", "-m", "torch.distributed.run", "train.sh"])
    first, second = (node.start(parent=node.start(parent=launcher, name="bash")) for _ in range(2))
    assert node.job(first) == node.job(second, **ONE_NODE)


def test_a_job_that_spans_nodes_has_one_id(node, other_node):
    job = node.job(node.start(), **TWO_NODES, UNDERRUN_RUN_ID="a1")
    assert other_node.job(other_node.start(), **TWO_NODES, UNDERRUN_RUN_ID="b2") == job
    for change in ({"MASTER_ADDR": "node3"}, {"MASTER_PORT": "1"}, {"TORCHELASTIC_RUN_ID": "x"}):
        assert node.job(node.start(), **TWO_NODES | change).id != job.id


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from(CLAIMS), st.text() | st.sampled_from("124")))
def test_no_claim_gives_two_users_one_id_or_an_id_that_needs_quoting(node, claims):
    mine, theirs = (node.job(node.start(uid=uid), **claims) for uid in (70001, 70002))
    assert mine.id != theirs.id
    assert (mine.owner, theirs.owner) == ("uid:70001", "uid:70002")
    assert re.fullmatch(r"[\w-]{1,24}", mine.id, re.ASCII)


@pytest.mark.parametrize("how", ["spawn", "fork", "forkserver"])
def test_real_ranks_share_their_launchers_job(tmp_path, how):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    command = [sys.executable, script, tmp_path / "end", how]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        try:
            pids = [int(launcher.stdout.readline()) for _ in range(2)]
            first, second, parent, unrelated = (
                asyncio.run(JobResolver().resolve(owner_of(pid), {}))
                for pid in (*pids, launcher.pid, os.getpid())
            )
        finally:
            (tmp_path / "end").touch()
    assert first.id == second.id == parent.id != unrelated.id
    assert first.kind == "launcher"
