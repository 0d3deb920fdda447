"""Peers that never read, never speak, or die in an upload, beside a job that must not notice."""

import contextlib
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import fake_agent
from common import (
    check_tidy,
    descriptors,
    finish_unhindered,
    private_mib,
    show,
    sound_daemon,
    start_stepper,
    wait_for_registration,
)
from support import wait_until

from underrun import protocol
from underrun.monitor.connections import MAX_COMMANDS_PER_OWNER

MAX_MIB_PER_PEER = 1.0
DEAF_COMMANDS = MAX_COMMANDS_PER_OWNER - 4
"""The crowd has our owner, whose last commands we need ourselves."""
EVICTION_S = 400
"""The HTTP server keeps an idle connection for 330 s."""
FILE_BYTES = 4 * protocol.MAX_FRAME_BYTES


def run(short, seed):
    chance, crowd, deaths = random.Random(seed), 20 if short else 200, 5 if short else 100
    with sound_daemon() as daemon:
        job = start_stepper(daemon)
        wait_for_registration(daemon, job.pid)
        content = chance.randbytes(FILE_BYTES)
        stored = upload(daemon, content, share=1)
        at_rest = descriptors(daemon.program.pid)
        for _ in range(deaths):
            failed = upload(daemon, content, share=chance.random())
            assert "before it had delivered" in failed["reason"], failed["reason"]
        show("agents that died in an upload", deaths)
        before_mib = private_mib(daemon.program.pid)
        with contextlib.ExitStack() as held, ThreadPoolExecutor() as pool:
            stalled = pool.submit(upload, daemon, content, share=0.5, hang_up=False)
            for number in range(crowd):
                hold_deaf_and_mute(daemon, held, stored if number < DEAF_COMMANDS else None)
            capture = daemon.capture(job.pid)
            assert capture["state"] == "done", capture["reason"]
            # It fails, or with py-spy on the PATH it has stacks. Half a trace is never kept.
            assert not any("trace" in gift["files"] for gift in stalled.result()["processes"])
            grown_mib = private_mib(daemon.program.pid) - before_mib
            show("peers that never read or never speak", f"{4 * crowd}, for {grown_mib:.0f} MiB")
            assert grown_mib < MAX_MIB_PER_PEER * 4 * crowd
            if not short:
                began = time.monotonic()
                wait_until(
                    lambda: descriptors(daemon.program.pid) <= at_rest, "their eviction", EVICTION_S
                )
                show("all were dropped after another", f"{time.monotonic() - began:.0f} s")
        wait_until(lambda: descriptors(daemon.program.pid) <= at_rest, "descriptors to close")
        check_tidy(daemon)
        show("longest step of the job", f"{finish_unhindered(job)} s")


def upload(daemon, content, share, hang_up=True):
    """Plays an agent that sends only a share of its answer. Returns the capture."""

    def respond(agent, capture_id):
        header = {"type": "file", "id": capture_id, "kind": "trace", "size": len(content)}
        agent.send(header)
        frames = b"".join(protocol.chunks(content))
        agent.send_frame(frames[: int(share * len(frames))])
        if share == 1:
            agent.send({"type": "captured", "id": capture_id, "steps": 1})
        elif hang_up:
            agent.close()

    return fake_agent.answer_capture(daemon, respond)


def hold_deaf_and_mute(daemon, held, stored):
    """Four connections: on the socket and over HTTP, one that never reads and one that is mute."""
    deaf, _ = (
        held.enter_context(contextlib.closing(protocol.Connection(str(daemon.socket), 60)))
        for _ in range(2)
    )
    if stored:
        name = stored["processes"][0]["files"]["trace"]
        deaf.send({"type": "read", "id": stored["id"], "name": name})
    address = urlsplit(daemon.url)
    deaf, _ = (
        held.enter_context(socket.create_connection((address.hostname, address.port)))
        for _ in range(2)
    )
    deaf.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n" * 5)
