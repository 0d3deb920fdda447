"""One job on two real daemons, captured by `underrun capture` and by gateways."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from calls import READ, Gateway, Stub, call, certificate, firing, token_files
from harness import Daemon, underrun
from servers import Prometheus
from support import free_port, wait_until


@pytest.fixture(scope="module", autouse=True)
def slow_rank(cluster):
    cluster.nodes[1].job.process.send_signal(signal.SIGUSR1)


def capture_job(cluster, *options, **more):
    return underrun(
        "capture", "--job", cluster.job_id, "--token-file", cluster.token_file, *options, **more
    )


def notes(capture):
    return {node["address"]: node["note"] for node in capture["nodes"] if node["note"]}


def test_hosts_are_asked_directly_and_one_that_is_dead_is_named(cluster):
    dead = f"127.0.0.1:{free_port()}"
    hosts = ",".join([dead, *reversed(cluster.urls)])
    result = capture_job(cluster, "--hosts", hosts, "--steps", 3, "--json")
    assert result.returncode == 0, result.stderr
    capture = json.loads(result.stdout)
    assert capture == cluster.joined()[0]
    assert capture["pids"] == [node.job.pid for node in cluster.nodes]
    assert len({(p["first_step"], p["steps"], p["note"]) for p in capture["processes"]}) == 1
    assert notes(capture) == {f"http://{dead}": "did not answer: connection refused"}


def test_a_stopped_daemon_is_named_and_the_next_rank_stores_the_capture(cluster, tmp_path):
    lowest, other = cluster.daemons
    with Gateway(tmp_path, {"hosts": cluster.urls}) as gateway:
        lowest.program.process.send_signal(signal.SIGSTOP)
        try:
            result = capture_job(cluster, "--gateway", gateway.url)
        finally:
            lowest.program.process.send_signal(signal.SIGCONT)
    assert result.returncode == 0, result.stderr
    capture = other.captures()[0]
    assert f"underrun show {capture['id']}" in result.stdout
    assert notes(capture) == {lowest.url: "did not answer in 2 s"}


def test_two_gateways_with_one_alert_capture_once(cluster, tmp_path):
    before = [len(daemon.captures()) for daemon in cluster.daemons], len(cluster.joined())
    body, daemons = firing({"job_id": cluster.job_id}), {"hosts": cluster.urls, "timeout": "30s"}
    with Gateway(tmp_path / "a", daemons) as one, Gateway(tmp_path / "b", daemons) as other:

        def post(gateway):
            return call(f"{gateway.url}/api/v1/alerts", body).json["outcomes"][0]["capture_id"]

        with ThreadPoolExecutor() as threads:
            assert len(list(filter(None, threads.map(post, [one, other] * 3)))) == 1
        wait_until(lambda: len(cluster.joined()) > before[1], "the job's capture")
        assert (post(one), post(other)) == (None, None)
    assert [len(d.captures()) - n for d, n in zip(cluster.daemons, before[0], strict=True)] == [
        2,
        1,
    ]


def test_prometheus_finds_the_whole_job_from_one_gpu_and_no_text_steers_it(cluster, tmp_path):
    uuid, instance = cluster.nodes[1].double.uuid(1), cluster.urls[1].removeprefix("http://")
    with (
        Stub() as bystander,
        Prometheus(tmp_path, cluster.urls) as prometheus,
        Gateway(tmp_path, {"timeout": "30s"}, prometheus={"url": prometheus.url}) as gateway,
    ):
        prometheus.wait_for("count(underrun_job_info) == 2")
        found = call(f"{gateway.url}/api/v1/daemons?job_id={cluster.job_id}", token=READ)
        assert found.json == sorted(cluster.urls)
        for labels in (
            {"UUID": uuid, "instance": bystander.address},
            {"gpu": "1", "instance": instance},
        ):
            before = len(cluster.joined())
            (outcome,) = call(f"{gateway.url}/api/v1/alerts", firing(labels)).json["outcomes"]
            assert outcome["job_id"] == cluster.job_id and outcome["capture_id"], outcome
            wait_until(lambda before=before: len(cluster.joined()) > before, "the job's capture")
            assert len(cluster.joined()[0]["processes"]) == 2
        for labels, reason in (
            ({"gpu": "1"}, "Name it by its UUID"),
            ({"gpu": "1", "instance": bystander.address}, "No registered process"),
            ({"job_id": 'x"}[1h])) or underrun_job_info #\\'}, "knows no daemon"),
            ({"job_id": "team/né\ufffd\n"}, "knows no daemon"),
            ({"job_id": bystander.url}, "knows no daemon"),
        ):
            answer = call(f"{gateway.url}/api/v1/alerts", firing(labels))
            assert answer.status == 200 and reason in answer.json["outcomes"][0]["reason"]
    assert bystander.requests == []


def test_a_hang_is_traced_to_its_rank_across_nodes(cluster):
    stuck = cluster.nodes[1].job.process
    stuck.send_signal(signal.SIGUSR2)
    try:
        result = capture_job(cluster, "--hosts", ",".join(cluster.urls), "--json")
    finally:
        stuck.send_signal(signal.SIGUSR2)
    assert result.returncode == 0, result.stderr
    verdict = json.loads(result.stdout)["verdict"]
    assert (verdict["cause"], verdict.get("rank")) == ("hang", 1), verdict


def test_what_goes_wrong_is_explained(cluster, tmp_path):
    hosts, dead = ",".join(cluster.urls), f"127.0.0.1:{free_port()}"
    read = token_files(tmp_path)["read_token_file"]
    for options, status, complaint in (
        (["--hosts", hosts, "--job", "nobody"], 1, "no registered process on the 2 nodes"),
        (["--hosts", hosts, "--token-file", read], 1, "needs the control token"),
        (["--hosts", "gpu[1-"], 2, "gpu[01-04,07]"),
        (["--hosts", hosts, "--gateway", dead], 2, "Choose one of"),
        ([], 1, f"The gateway at http://{dead} did not answer"),
    ):
        result = capture_job(cluster, *options, env={"UNDERRUN_GATEWAY": dead})
        assert result.returncode == status and complaint in result.stderr, result.stderr


def test_a_job_on_one_node_keeps_its_own_capture_over_mutual_tls(tmp_path):
    server, client = certificate(tmp_path, "server"), certificate(tmp_path, "client")
    tls = {**server, "client_ca_file": client["cert_file"]}
    with Daemon(auth=token_files(tmp_path), tls=tls) as daemon:
        daemon.train("train.py")
        request = {"job_id": daemon.status()["jobs"][0]["job"]["id"]}
        daemons = {"hosts": daemon.status()["listen"], "timeout": "30s", **client}
        with Gateway(tmp_path / "a", daemons) as gateway:
            refused = call(f"{gateway.url}/api/v1/captures", request)
        assert refused.status == 502 and "certificate is not trusted" in refused.json["error"]
        with Gateway(tmp_path / "b", {**daemons, "ca_file": server["cert_file"]}) as gateway:
            assert call(f"{gateway.url}/api/v1/captures", request).json == daemon.captures("done")
        assert len(daemon.captures()) == 1


def test_one_real_job_among_a_thousand_alerts_is_captured_once(cluster, tmp_path):
    gone = [{"job_id": f"gone-{number}"} for number in range(999)]
    body = firing(*gone, {"job_id": cluster.job_id}, starts_at="2026-02-02T00:00:00Z")
    before = len(cluster.joined())
    with Gateway(tmp_path, {"hosts": cluster.urls, "timeout": "30s"}) as gateway:

        def post(body):
            answer = call(f"{gateway.url}/api/v1/alerts", body)
            assert answer.status == 200
            return next(o for o in answer.json["outcomes"] if o["job_id"] == cluster.job_id)

        assert post(body)["capture_id"]
        wait_until(lambda: len(cluster.joined()) > before, "the job's capture")
        assert len(cluster.joined()[0]["processes"]) == 2
        assert "this alert has its capture" in post(body)["reason"]
        # An alert that only the last node has had holds back the first too.
        body = firing({"job_id": cluster.job_id}, starts_at="2026-03-03T00:00:00Z")
        (own,) = call(f"{cluster.urls[1]}/api/v1/alerts", body).json["outcomes"]
        assert f"this alert has its capture, {own['capture_id']}" in post(body)["reason"]
        wait_until(lambda: not cluster.daemons[1].captures("recording"), "its capture")


def test_a_daemon_does_not_wait_for_a_step_that_is_out_of_reach(cluster):
    daemon = cluster.daemons[0]
    order = {"job_id": cluster.job_id, "options": {"start_step": 10**12}}
    capture_id = call(f"{daemon.url}/api/v1/shares/order", order).json
    wait_until(
        lambda: not daemon.captures("recording") and daemon.captures()[0]["id"] == capture_id
    )
    assert daemon.captures()[0]["processes"][0]["steps"]
