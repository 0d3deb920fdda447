"""One peer's bad manners get a refusal, and harm nobody else."""

import contextlib
import functools
import gzip
import json
import random

import fake_agent
import pytest
from harness import Daemon
from hypothesis import given, settings
from hypothesis import strategies as st
from nvml_double import NvmlDouble
from support import wait_until

from underrun import protocol
from underrun.protocol import CHUNK, HEADER, MESSAGE, frame

HELLO = frame(MESSAGE, b'{"type": "hello"}')


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    nvml = NvmlDouble(tmp_path_factory.mktemp("nvml"))
    nvml.set(1, utilization=30)
    everything = {name: {"for": "1h"} for name in ("slowdown", "hang", "low_utilization")}
    with Daemon(nvml.env, everything, sampling={"interval": "100ms"}) as running:
        running.nvml = nvml
        yield running
    assert "Traceback" not in running.log, running.log


@contextlib.contextmanager
def agent(daemon, **fields):
    with contextlib.closing(fake_agent.connect(daemon.socket)) as connection:
        fake_agent.report(connection, **fields)
        wait_until(lambda: [p for p in daemon.processes() if p["steps"]], "the report")
        yield connection
    wait_until(lambda: not daemon.processes(), "the process to leave")


def message(**fields):
    return frame(MESSAGE, json.dumps(fields).encode())


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "not underrun's protocol"),
        (HEADER.pack(MESSAGE, 2**31), "over the limit"),
        (HEADER.pack(MESSAGE, 100_000), "over the limit"),
        (frame(MESSAGE, b"[" * 16_000), "malformed"),
        (frame(MESSAGE, b'{"type": "\xff"}'), "malformed"),
        (frame(CHUNK, b"data"), "in place of a message"),
        (message(type="hello", protocol=99), "Upgrade the daemon"),
        (message(type="capture", target={}, options={"steps": 10**6}), "<= 1000"),
        (message(type="read", id="x", name="../../etc/passwd"), "No single capture"),
        (HELLO + message(type="file", id="x", kind="trace", size=2**40), "malformed"),
        (HELLO + message(type="report", progress={"steps": 10**400}), "range"),
        (HELLO + message(type="report", progress={"step_buckets": [1]}), "buckets"),
        (HELLO + message(type="report", progress={}) * 400, "messages a second"),
        (HEADER.pack(MESSAGE, 100) + b"{", "to arrive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_peer_is_refused(daemon, data, reason):
    with contextlib.closing(protocol.Connection(str(daemon.socket), 60)) as connection:
        connection.send_frame(data)
        answer = connection.receive()
    assert answer["type"] == "refused"
    assert reason in answer["reason"]
    assert daemon.status()["jobs"] == []


numbers = st.sampled_from([0, 1, -1, 3, 10**18, 0.0, 0.5, -2.5, 1e-20, 1e-300, 1e18, 1e300, None])
progress = st.dictionaries(
    st.sampled_from(
        ["steps", "step_seconds", "samples", "stalled_s", "step_age_s", "recent_step_s"]
    ),
    numbers,
) | st.fixed_dictionaries(
    {"steps": st.just(5), "phase_seconds": st.dictionaries(st.text(), numbers, max_size=2)}
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(progress, min_size=1, max_size=6), st.binary(max_size=20))
def test_no_report_upsets_the_daemon(daemon, reports, tail):
    connection = fake_agent.connect(daemon.socket)
    with contextlib.closing(connection), contextlib.suppress(ConnectionError):
        for each in reports:
            connection.send({"type": "report", "progress": each})
        daemon.status()
        assert "underrun_registered_processes" in daemon.scrape()
        connection.send_frame(tail)
    assert "Traceback" not in daemon.program.output


def test_a_newer_agents_unknown_fields_and_messages_are_ignored(daemon):
    with agent(daemon, novelty=1) as connection:
        connection.send({"type": "novelty"})
        fake_agent.report(connection, steps=11)
        wait_until(lambda: daemon.processes()[0]["steps"] == 11)


def test_a_process_is_matched_by_the_uuid_that_torch_prints(daemon):
    wait_until(lambda: daemon.status()["gpus"])
    with agent(daemon, gpus=[daemon.nvml.uuid(1).removeprefix("GPU-")]):
        assert daemon.processes()[0]["gpus"] == [daemon.nvml.uuid(1)]
        assert "no registered process on GPU 0" in daemon.cli("capture", "--gpu", "0").stderr


def deliver(daemon, respond):
    ask = functools.partial(daemon.cli, "capture", "--json", "--pid")
    result = fake_agent.answer_capture(daemon, respond, ask)
    assert result.returncode == 1
    capture = json.loads(result.stdout)
    assert capture == daemon.captures("failed")[0]
    return capture


def test_an_agent_that_dies_in_an_upload_fails_the_capture_and_leaves_no_file(daemon):
    def die(connection, capture_id):
        connection.send({"type": "file", "id": capture_id, "kind": "trace", "size": 10**6})
        connection.send_frame(frame(CHUNK, bytes(protocol.MAX_FRAME_BYTES)))
        connection.close()

    capture = deliver(daemon, die)
    assert "before it had delivered" in capture["reason"]
    assert not list(daemon.directory.glob(f"data/**/{capture['id']}/*trace*"))


def test_a_capture_with_no_evidence_fails_with_the_agents_reason_as_plain_text(daemon):
    def refuse(connection, capture_id):
        connection.send({"type": "captured", "id": capture_id, "note": "[red]busy\x1b[2J"})

    assert "[red]busy\ufffd[2J" in deliver(daemon, refuse)["reason"]
    assert "[red]busy" in daemon.cli("list").stdout


def test_a_failed_analysis_keeps_the_trace(daemon, tmp_path):
    junk = gzip.compress(random.Random(0).randbytes(600_000))

    def send_junk(connection, capture_id):
        fake_agent.send_file(connection, capture_id, "trace", junk)
        connection.send({"type": "captured", "id": capture_id, "steps": 1})

    capture = deliver(daemon, send_junk)
    assert "The analysis failed" in capture["reason"]
    daemon.json("export", capture["id"], tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [junk]
