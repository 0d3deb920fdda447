"""The gateway's settings, and whom it contacts, against servers that answer as told."""

import json
import math
import re
import signal
from pathlib import Path

import pytest
from calls import CONTROL, READ, Gateway, Stub, call, firing
from harness import underrun
from hypothesis import given, settings
from hypothesis import strategies as st
from support import free_port

from underrun.gateway.steps import agree
from underrun.records.cluster import NodeJob
from underrun.settings import hosts
from underrun.settings.gateway import Daemons, GatewaySettings
from underrun.settings.loader import all_keys

ALERT = firing({"job_id": "team/train"})


def prometheus_with(series, targets):
    """`targets` maps an instance to its address."""

    def answer(_):
        result = [{"metric": {"job": "underrun", "instance": name}} for name in series]
        listed = [
            {"labels": {"job": "underrun", "instance": name}, "scrapeUrl": f"{url}/metrics"}
            for name, url in targets.items()
        ]
        return 200, {"data": {"result": result, "activeTargets": listed}}

    return Stub(answer)


def test_only_listed_targets_are_contacted_and_no_redirect_is_followed(tmp_path):
    with (
        Stub() as bystander,
        Stub(lambda _: (307, {}, ("Location", bystander.url))) as listed,
        prometheus_with(["gpu1", bystander.address], {"gpu1": listed.url}) as prometheus,
        Gateway(tmp_path, prometheus={"url": prometheus.url}) as gateway,
    ):
        answer = call(f"{gateway.url}/api/v1/alerts", ALERT)
    assert "HTTP status 307" in answer.json["outcomes"][0]["reason"]
    assert len(listed.requests) == 1 and bystander.requests == []
    assert all("Authorization" not in request.headers for request in prometheus.requests)


def test_without_prometheus_the_alert_is_to_be_sent_again_unless_hosts_are_listed(tmp_path):
    down = {"url": f"http://127.0.0.1:{free_port()}"}
    with Gateway(tmp_path / "a", prometheus=down) as gateway:
        answer = call(f"{gateway.url}/api/v1/alerts", ALERT)
        assert answer.status == 503 and "prometheus.url" in answer.json["outcomes"][0]["reason"]
        assert call(f"{gateway.url}/-/ready", token=None).status == 200
    with (
        Stub(lambda _: (200, [])) as daemon,
        Gateway(tmp_path / "b", {"hosts": [daemon.address]}, prometheus=down) as gateway,
    ):
        assert call(f"{gateway.url}/api/v1/alerts", ALERT).status == 200
        assert len(daemon.requests) == 1


def test_it_needs_its_token_and_takes_a_new_one_on_sighup(tmp_path):
    with Stub(lambda _: (200, [])) as daemon, Gateway(tmp_path, {"hosts": daemon.url}) as gateway:
        url = f"{gateway.url}/api/v1/alerts"
        assert [call(url, ALERT, token).status for token in (None, READ)] == [401, 403]
        Path(gateway.auth["control_token_file"]).write_text("new")
        gateway.process.send_signal(signal.SIGHUP)
        gateway.wait_for("Reloaded")
        assert [call(url, ALERT, token).status for token in (CONTROL, "new")] == [401, 200]
        assert [request.headers["Authorization"] for request in daemon.requests] == ["Bearer new"]
        assert gateway.finish() == 0


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "need prometheus.url or daemons.hosts"),
        ("prometheus: {url: localhost:9090}", "begins with http://"),
        ("daemons:\n  hosts: gpu[4-1]", "line 2: daemons.hosts is 'gpu[4-1]'"),
    ],
)
def test_check_explains_a_mistake(tmp_path, text, complaint):
    (config := tmp_path / "gateway.yaml").write_text(text)
    result = underrun("gateway", "--config", config, "--check")
    assert result.returncode == 2 and complaint in result.stderr, result.stderr


def test_the_manual_gives_every_key():
    manual = (Path(__file__).parents[2] / "docs/reference/gateway.md").read_text()
    keys = set(all_keys(GatewaySettings))
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert leaves <= set(re.findall(r"`([a-z_.]+)`", manual))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpu[08-10,3],login", "gpu08:7 gpu09:7 gpu10:7 gpu3:7 login:7"),
        ("r[1-2]n[9-10]-ib", "r1n9-ib:7 r1n10-ib:7 r2n9-ib:7 r2n10-ib:7"),
        ("a\nb, a:7 c:9", "a:7 b:7 c:9"),
        ("10.0.0.[1-2]:9,[::1]:9,[::2]", "10.0.0.1:9 10.0.0.2:9 [::1]:9 [::2]:7"),
    ],
)
def test_host_lists_expand_as_in_slurm(text, expected):
    urls = Daemons(hosts=(hosts.expand(text),), port=7).urls
    assert urls == [f"http://{address}" for address in expected.split()]


def test_a_huge_host_list_is_refused_at_once():
    with pytest.raises(ValueError, match="at most 20,000"):
        hosts.expand("n[0-999999999]m[0-999999999]")


@settings(derandomize=True, deadline=None)
@given(st.text("ab019[],-:./ @#?") | st.text())
def test_any_host_list_gives_plain_addresses_or_is_explained(text):
    try:
        urls = Daemons(hosts=(hosts.expand(text),)).urls
    except ValueError as expected:
        assert "hosts" in str(expected)
    else:
        assert urls and all(re.fullmatch(r"http://([\w.-]+|\[[\w:.]+\]):\d+", url) for url in urls)


def test_the_agreed_step_allows_for_the_delay_unless_ranks_count_apart():
    def shares(*steps, step_s=0.1):
        return [NodeJob("job", "node", start_step=step, step_s=step_s) for step in steps]

    assert agree(shares(100, 104, None), late_s=3) == [134, 134, None]
    assert agree(shares(10, 11, step_s=60), late_s=3) == [12, 12]
    assert agree(shares(100, 90_000, 90_001), late_s=0) == [None, 90_001, 90_001]
    assert agree(shares(None), late_s=0) == [None]


@settings(derandomize=True, deadline=None)
@given(st.none() | st.integers(), st.none() | st.floats(), st.floats(0, 100))
def test_no_node_makes_the_others_wait_long(start_step, step_s, late_s):
    healthy = [NodeJob("job", "node", start_step=step, step_s=0.1) for step in (100, 104)]
    odd = NodeJob("job", "odd", start_step=start_step, step_s=step_s)
    one, other, own = agree([*healthy, odd], late_s)
    assert one == other and 104 <= one <= 101 + (late_s + 30) / 0.1
    assert own in (None, one)


def node(**share):
    """A daemon that has job 7, takes its order, and then fails."""
    answers = {"survey": (200, [{"job_id": "7", "node": "n", **share}]), "order": (202, "id")}
    return Stub(lambda path: answers.get(path.rpartition("/")[2], (409, {"error": "it failed"})))


def requests_to(stub, route):
    return [json.loads(request.body) for request in stub.requests if request.path.endswith(route)]


def test_each_host_is_surveyed_once_for_a_batch(tmp_path):
    others = [{label: f"other-{n}"} for n in range(300) for label in ("job_id", "uuid")]
    with (
        node(gpus=["GPU-1"]) as holder,
        Stub(lambda _: (200, [])) as idle,
        Gateway(tmp_path, {"hosts": [holder.address, idle.address], "timeout": "30s"}) as gateway,
    ):
        answer = call(f"{gateway.url}/api/v1/alerts", firing(*others, {"uuid": "GPU-1"}))
    assert [o["job_id"] for o in answer.json["outcomes"] if o["capture_id"]] == ["7"]
    assert [len(requests_to(stub, "survey")) for stub in (holder, idle)] == [1, 1]


@pytest.mark.parametrize(
    "absurd",
    [
        {"start_step": 100, "step_s": 5e-324},
        {"start_step": 100, "step_s": 1e-5},
        {"start_step": 10**12, "step_s": 1e-12},
        {"start_step": 10**30, "step_s": -1},
        {"start_step": -5, "step_s": 1e308},
        {"start_step": 100, "step_s": math.nan},
    ],
    ids=str,
)
def test_a_node_s_absurd_pace_leaves_the_others_their_common_step(absurd, tmp_path):
    with (
        node(ranks=[0], **absurd) as odd,
        node(ranks=[1], start_step=100, step_s=0.5) as one,
        node(ranks=[2], start_step=101, step_s=0.5) as other,
        Gateway(tmp_path, {"hosts": [odd.url, one.url, other.url], "timeout": "30s"}) as gateway,
    ):
        answer = call(f"{gateway.url}/api/v1/alerts", firing({"job_id": "7"}))
    assert answer.status == 200 and answer.json["outcomes"][0]["capture_id"]
    (step,) = {requests_to(stub, "order")[0]["options"]["start_step"] for stub in (one, other)}
    assert 101 < step <= 170
