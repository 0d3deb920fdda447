"""Counting a model's calls survives what a job does, and never makes a busy job look stuck."""

import pytest
from harness import JOB_PYTHON, PROGRAMS


@pytest.mark.parametrize(
    "scenario",
    [
        "recurses_with_a_high_limit",
        "is_interrupted_at_each_line",
        "trains_under_a_patch",
        "goes_on_with_a_graph",
        "goes_on_with_a_frozen_model",
    ],
)
def test_the_count_holds_when_a_job(daemon, scenario):
    job = daemon.run(JOB_PYTHON, PROGRAMS / "served.py", scenario)
    assert job.wait() == 0, job.output


def test_a_job_is_watched_whatever_its_threads_call_themselves(daemon):
    daemon.train("served.py", "names_a_thread_by_number")
    threads = daemon.evidence(daemon.capture(), "recording")["threads"]
    assert "unnamed" in [thread["name"] for thread in threads]
