"""Alerts posted to a daemon."""

import contextlib
import json
import signal
import time

import fake_agent
import msgspec
import pytest
import yaml
from calls import call, firing
from harness import Daemon
from hypothesis import given, settings
from hypothesis import strategies as st
from support import wait_until

from underrun.triggers.policy import LedgerEntry
from underrun.web import alerts


def post(node, body):
    """The one outcome, once any capture has ended."""
    answer = call(f"{node.daemon.url}/api/v1/alerts", body)
    assert answer.status == 200, answer.body
    wait_until(lambda: not node.daemon.status()["jobs"][0]["capturing"], "the capture")
    (outcome,) = answer.json["outcomes"]
    return outcome


@contextlib.contextmanager
def triggers(daemon, **changes):
    def reload(rules):
        reloads = daemon.program.output.count("Reloaded")
        daemon.config.write_text(yaml.safe_dump({**daemon.settings, "triggers": rules}))
        daemon.program.process.send_signal(signal.SIGHUP)
        wait_until(lambda: daemon.program.output.count("Reloaded") > reloads, "a reload")

    reload({**daemon.settings["triggers"], **changes})
    yield
    reload(daemon.settings["triggers"])


@pytest.mark.parametrize("label", ["job_id", "uuid", "UUID", "gpu"])
def test_each_label_picks_the_job_and_a_repeat_captures_nothing(node, label):
    value = {"job_id": node.job_id, "gpu": "1"}.get(label, node.double.uuid(1))
    capture_id = post(node, firing({label: value}))["capture_id"]
    capture = node.daemon.captures()[0]
    assert (capture["id"], capture["trigger"], capture["state"]) == (capture_id, "alert", "done")
    assert (capture["pids"], capture["reason"]) == ([node.job.pid], "alert Low fires")
    assert (
        post(node, firing({label: value}))["reason"] == f"this alert has its capture, {capture_id}"
    )


def test_alerts_about_one_job_share_a_capture_and_a_new_firing_gets_another(node):
    both = {"alertname": "Both", "gpu": "1"}, {"alertname": "Both", "job_id": node.job_id}
    assert post(node, firing(*both))["capture_id"]
    assert not post(node, firing(both[1]))["capture_id"]
    assert post(node, firing(both[1], starts_at="2026-01-02T00:00:00Z"))["capture_id"]


def test_grafanas_webhook_is_understood(node):
    body = firing({"alertname": "Grafana", "job_id": node.job_id, "grafana_folder": "GPUs"})
    body["alerts"][0] |= {
        "values": {"B": 0.1},
        "valueString": "",
        "fingerprint": "c6eadffa33fcdf37",
    }
    assert post(node, body | {"orgId": 1, "state": "alerting", "version": "1"})["capture_id"]


def test_what_captures_nothing_says_why(node):
    elsewhere = {"uuid": "GPU-of-another-node", "gpu": "1"}
    for body, reason in (
        (firing({"job_id": node.job_id, "a": "b"}, status="resolved"), "not firing"),
        (firing({}), "no job_id, uuid or gpu label"),
        (firing({"gpu": "0"}), "no registered process"),
        (firing(elsewhere), "no registered process"),
    ):
        outcome = post(node, body)
        assert outcome["capture_id"] is None and reason in outcome["reason"]


def test_cooldown_and_budget_apply(node):
    assert post(node, firing({"alertname": "First", "gpu": "1"}))["capture_id"]
    second = firing({"alertname": "Second", "gpu": "1"})
    with triggers(node.daemon, cooldown="1h"):
        assert "cooling down" in post(node, second)["reason"]
    with triggers(node.daemon, budget={"per_node": 1}):
        assert "budget" in post(node, second)["reason"]


def test_a_repeat_captures_nothing_after_a_restart(node):
    body, daemon = firing({"alertname": "Lasting", "job_id": node.job_id}), node.daemon
    capture_id = post(node, body)["capture_id"]
    memory = daemon.directory / "data" / "state" / "alerts.json"
    wait_until(lambda: memory.exists() and capture_id in memory.read_text(), "the alert's record")
    daemon.stop()
    daemon.start()
    daemon.wait_for_steps(node.job, 1)
    wait_until(lambda: daemon.processes()[0]["gpus"], "the job's GPU")
    assert capture_id in post(node, body)["reason"]


def test_a_job_that_hangs_is_not_under_the_cooldown_of_slow_ones(auth):
    with Daemon(auth=auth) as daemon:
        with contextlib.closing(fake_agent.connect(daemon.socket)) as agent:
            fake_agent.report(agent)
            (job,) = wait_until(lambda: daemon.status()["jobs"], "the job")
        daemon.stop()
        job = job["job"]
        slow = LedgerEntry(time.time(), job["owner"], job["id"], "speed", "input")
        (state := daemon.directory / "data" / "state").mkdir(exist_ok=True)
        (state / "ledger.json").write_bytes(msgspec.json.encode([slow]))
        daemon.start()
        with contextlib.closing(fake_agent.connect(daemon.socket)) as agent:

            def outcome(steps, stalled_s):
                fake_agent.report(agent, progress={"steps": steps, "stalled_s": stalled_s})
                wait_until(lambda: [p["steps"] for p in daemon.processes()] == [steps], "a report")
                body = firing({"job_id": job["id"]})
                return call(f"{daemon.url}/api/v1/alerts", body).json["outcomes"][0]

            assert "cooling down" in outcome(10, stalled_s=1)["reason"]
            assert outcome(11, stalled_s=900)["capture_id"]


KEYS = st.sampled_from(["alerts", "labels", "status", "startsAt", "job_id", "gpu", "alertname"])
VALUES = st.recursive(
    st.none() | st.integers() | st.text() | st.just("firing"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)
ALERTS = st.fixed_dictionaries({"labels": st.dictionaries(KEYS, st.text(max_size=300))})


@settings(derandomize=True, deadline=None)
@given(st.lists(ALERTS | VALUES, max_size=4))
def test_any_body_is_refused_or_each_alert_is_accounted_for(items):
    try:
        notification = msgspec.json.decode(json.dumps({"alerts": items}), type=alerts.Notification)
    except ValueError:
        return
    aimed, passed = notification.by_target()
    assert len(passed) + sum(map(len, aimed.values())) == len(items)
    for target, some in aimed.items():
        assert target.job or target.gpu, "an empty target would match every job"
        assert alerts.alarm(some) == alerts.alarm(some[::-1])
