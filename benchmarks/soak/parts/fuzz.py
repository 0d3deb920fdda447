"""Mutates the protocol in both directions: at a real daemon, and at a real agent."""

import contextlib
import gzip
import json
import os
import random
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import fake_agent
from common import (
    PROGRAMS,
    check_log,
    check_tidy,
    finish_unhindered,
    show,
    sound_daemon,
    start,
    start_stepper,
    wait_for_registration,
)
from harness import TRIGGERS
from mutations import encode, garble, mutate
from nvml_double import NvmlDouble
from prometheus_client.parser import text_string_to_metric_families
from training import TRAINER, check_weights, digests

from underrun import protocol

INTERVAL_S = 0.05
EAGER = {name: {"for": "50ms"} for name in TRIGGERS} | {"observe_only": True}
COMMANDS = (
    {"type": "status", "protocol": 1},
    {"type": "list", "limit": 5},
    {"type": "show", "id": "20260101-000000-abcdef"},
    {"type": "read", "id": "20260101-000000-abcdef", "name": "analysis.json.gz"},
    {"type": "pause", "paused": False},
    {
        "type": "capture",
        "target": {"pid": 1, "job": "a job", "gpu": "0"},
        "options": {"steps": 1, "duration_s": 1.0, "start_step": 5},
    },
)
ORDER = {
    "type": "capture", "id": "an id", "steps": 2, "events": 20_000, "duration_s": 10.0,
    "start_step": 0, "patience_s": 10.0, "stacks": False, "shapes": True, "memory": False,
    "flops": False,
}  # fmt: skip


def run(short, seed):
    conversations, deliveries, orders = (50, 2, 8) if short else (3000, 100, 300)
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as pool:
        nvml = NvmlDouble(directory, gpus=1)
        nvml.set(0, utilization=30, processes=[os.getpid()])
        with sound_daemon(nvml.env, EAGER, sampling={"interval": f"{INTERVAL_S}s"}) as daemon:
            ordering = pool.submit(fuzz_an_agent, daemon, orders, random.Random(seed), short)
            for number in range(conversations):
                converse(daemon, nvml.uuid(0), random.Random(f"{seed}-{number}"))
            refusals = sum(daemon.metric("underrun_refusals_total"))
            show("conversations with the daemon", f"{conversations}, {refusals:.0f} refused")
            fuzz_evidence(daemon, deliveries, random.Random(seed))
            ordering.result()


def report(number, uuid):
    progress = {
        "steps": 10 * number, "step_seconds": 0.05 * number, "samples": 80 * number,
        "step_buckets": [number] * (len(protocol.STEP_BUCKETS_S) + 1),
        "phase_seconds": dict.fromkeys(protocol.PHASES, 0.001 * number),
        "step_age_s": 0.001, "stalled_s": 0.001, "evaluating": False, "recent_step_s": 0.005,
        "gpu_allocated_bytes": number << 20, "gpu_reserved_bytes": number << 21,
        "step_quantiles_s": {"p50": 0.005, "p90": 0.006, "p99": 0.007},
    }  # fmt: skip
    place = {"gpus": [uuid], "rank": 0, "world_size": 2}
    return {"type": "report", "progress": progress, "problems": ["a problem"], **place}


def converse(daemon, uuid, chance):
    """The daemon may refuse, but must log no exception, and go on giving sound answers."""
    if chance.random() < 0.2:
        script = [chance.choice(COMMANDS)]
    else:
        claims = dict.fromkeys(chance.sample(protocol.CLAIMS, 4), "2")
        script = [
            {"type": "hello", "protocol": 1, "claims": claims, "torch": "2.13.0"},
            *(report(number, uuid) for number in range(1, 6)),
            {"type": "captured", "id": "an id", "first_step": 1, "steps": 1, "pause_s": 0.1},
            {"type": "file", "id": "an id", "kind": "trace", "size": 10},
        ]
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(script))
        script[at] = mutate(script[at], chance)
    try:
        with contextlib.closing(protocol.Connection(str(daemon.socket), 60)) as connection:
            with contextlib.suppress(ConnectionError):
                for frame in map(encode, script):
                    connection.send_frame(
                        garble(frame, chance) if chance.random() < 0.02 else frame
                    )
                    time.sleep(INTERVAL_S / 2)
            daemon.status()
            families = text_string_to_metric_families(daemon.scrape())
            series = [(s.name, *sorted(s.labels.items())) for f in families for s in f.samples]
            assert len(series) == len(set(series)), "a series is repeated"
        check_log(daemon)
    except Exception:
        print(f"The conversation was {script!r:.5000}")
        check_log(daemon)
        raise


def fuzz_evidence(daemon, count, chance):
    """Delivers mutations of a real recording. A capture may fail, but not by an exception."""
    job = start_stepper(daemon)
    wait_for_registration(daemon, job.pid)
    recording = daemon.evidence(daemon.capture(job.pid), "recording")
    finish_unhindered(job)

    def respond(agent, capture_id):
        data = gzip.compress(json.dumps(mutate(recording, chance)).encode())
        fake_agent.send_file(agent, capture_id, "recording", data)
        agent.send({"type": "captured", "id": capture_id})

    outcomes, crashes = Counter(), set()
    for _ in range(count):
        capture = fake_agent.answer_capture(daemon, respond)
        outcomes[capture["state"]] += 1
        crashes.update(re.findall(r"\w+Error: .*", capture["reason"]))
    check_tidy(daemon)
    show("mutated recordings", f"{count}, {dict(outcomes)}")
    assert not crashes, f"the analysis raised {crashes}"


def fuzz_an_agent(daemon, count, chance, short):
    """Plays the daemon. The job must train on, and obey a sound order at the end."""
    path = str(daemon.directory / "impostor.sock")
    command = (sys.executable, PROGRAMS / "stepper.py") if short else (*TRAINER, "plain")
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        listener.settimeout(90)
        job = start(daemon, *command, env={"UNDERRUN_SOCKET": path})
        left = count
        while left:
            with listener.accept()[0] as agent, contextlib.suppress(ConnectionError):
                while left:
                    left -= 1
                    frame = encode(mutate(ORDER, chance))
                    agent.sendall(garble(frame, chance) if chance.random() < 0.05 else frame)
                    listen(agent, chance.uniform(0, 1.5))
        with listener.accept()[0] as agent:
            agent.sendall(encode(ORDER | {"id": "the last"}))
            assert listen(agent, 90, until=b'"captured", "id": "the last"'), "the agent is deaf"
    show("mutated orders to an agent", f"{count}; longest step {finish_unhindered(job)} s")
    if not short:
        check_weights("plain", digests(job.output))


def listen(agent, seconds, until=b'"captured"'):
    """Whether the agent said that in time."""
    heard, deadline = b"", time.monotonic() + seconds
    with contextlib.suppress(TimeoutError):
        while until not in heard:
            agent.settimeout(max(deadline - time.monotonic(), 0.001))
            if not (more := agent.recv(65536)):
                raise ConnectionResetError
            heard += more
    return until in heard
