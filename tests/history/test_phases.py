"""Real jobs that serve, evaluate, sit idle or never reach their first step."""

import json

import pytest
from harness import JOB_PYTHON, PROGRAMS, underrun
from support import wait_until

pytestmark = pytest.mark.slow
PROGRAM = PROGRAMS / "untrained.py"


def marked(comment):
    lines = PROGRAM.read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))
    return f"{PROGRAM}:{number} "


def start(daemon, *arguments):
    env = {"HF_HUB_OFFLINE": "1", "MALLOC_MMAP_THRESHOLD_": None, "TMPDIR": daemon.directory}
    job = daemon.run(JOB_PYTHON, PROGRAM, *arguments, env=env)
    wait_until(lambda: job.process.poll() is not None or daemon.processes(), "the job to register")
    assert job.process.poll() is None, job.output
    return job


def verdict_once(daemon, condition):
    """Stack samples take a few seconds to add up."""

    def fitting():
        verdict = daemon.capture()["verdict"]
        return condition(verdict) and verdict

    return wait_until(fitting, "the verdict")


def fixes(verdict):
    return [fix["id"] for fix in verdict["fixes"]]


@pytest.mark.parametrize(
    ("kind", "cause", "line"),
    [
        ("embed", "host", "slow result"),
        ("compiled", "host", "slow result"),
        ("generate", "host", "slow result"),
        ("embed_from_a_loader", "input", "slow dataset"),
    ],
)
def test_a_job_with_no_optimizer_gets_steps_a_trace_and_a_verdict(daemon, kind, cause, line):
    daemon.wait_for_steps(start(daemon, kind), 80)
    capture = daemon.capture()
    verdict = capture["verdict"]
    assert capture["processes"][0]["steps"] > 0
    assert (verdict["cause"], verdict["phase"]) == (cause, "inference"), verdict
    assert verdict["location"].startswith(marked(line))
    latency_s = daemon.evidence(capture, "recording")["latency_s"]
    assert 0 < latency_s["p50"] <= latency_s["p95"] and latency_s["p50"] < 0.04


def test_training_takes_over_from_inference(daemon, tmp_path):
    job = start(daemon, "embed_and_then_train", tmp_path / "go")
    daemon.wait_for_steps(job, 10)
    (tmp_path / "go").touch()
    daemon.wait_for_steps(job, 3000)
    capture = daemon.capture()
    assert capture["verdict"]["phase"] == "training"
    assert "write_result" not in str(capture["verdict"])
    assert "latency_s" not in daemon.evidence(capture, "recording")


@pytest.mark.parametrize(
    ("kind", "variant"),
    [("queue_runs_dry", "no_requests"), ("quiet_server", "few_requests"), ("notebook", "prompt")],
)
def test_a_process_with_nothing_to_do_is_idle(daemon, kind, variant):
    start(daemon, kind)
    verdict = verdict_once(daemon, lambda verdict: verdict["cause"] in ("idle", "hang"))
    assert (verdict["cause"], verdict["variant"]) == ("idle", variant)
    assert fixes(verdict) == ["release_gpu"]


@pytest.mark.parametrize(
    ("kind", "cause", "line", "fix"),
    [
        ("slow_scores", "host", "slow result", "move_host_work"),
        ("slow_validation_loader", "input", "slow dataset", "more_workers"),
        ("slow_validation_workers", "input", "slow dataset", "more_workers"),
        ("reinforcement", "host", "slow simulator", "parallel_environments"),
    ],
)
def test_evaluation_has_its_own_cause_line_and_share(daemon, kind, cause, line, fix):
    daemon.wait_for_steps(start(daemon, kind), 601)
    verdict = daemon.capture()["verdict"]
    assert (verdict["cause"], verdict["phase"]) == (cause, "evaluation"), verdict
    assert verdict["location"].startswith(marked(line))
    assert fix in fixes(verdict)
    assert verdict["measurements"]["evaluation_ratio"] > 0.3


@pytest.mark.parametrize(
    ("kind", "cause", "line", "first_fixes"),
    [
        ("skips_batches", "input", "skipping", ["restore_loader_state"]),
        ("tokenizes", "host", "tokenizing", ["prepare_offline"]),
        ("lone_rank", "hang", "joining", []),
    ],
)
def test_the_time_before_the_first_step_has_a_cause(daemon, kind, cause, line, first_fixes):
    start(daemon, kind)
    verdict = verdict_once(daemon, lambda verdict: verdict["cause"] != "inconclusive")
    assert (verdict["cause"], fixes(verdict)) == (cause, first_fixes), verdict
    assert verdict["location"].startswith(marked(line))


@pytest.mark.parametrize(
    ("kind", "cause", "line"),
    [
        ("slow_hook", "host", "slow hook"),
        ("anomaly_mode", "debug", "switch"),
        ("stuck_worker", "hang", "stuck"),
    ],
)
def test_the_line_is_found_where_the_loop_does_not_show_it(daemon, kind, cause, line):
    start(daemon, kind)
    verdict = verdict_once(daemon, lambda verdict: verdict["cause"] == cause)
    assert verdict["location"].startswith(marked(line))


def test_profile_blames_a_start_that_took_much_of_the_run(tmp_path):
    result = underrun("profile", "--output", tmp_path, "--", JOB_PYTHON, PROGRAM, "slow_start")
    assert result.returncode == 0, result.stderr
    verdict = json.loads((tmp_path / "capture.json").read_text())["verdict"]
    assert (verdict["cause"], verdict["variant"]) == ("host", "before_steps"), verdict
    assert verdict["location"].startswith(marked("slow result"))
