"""Speaks the agent's protocol by hand, to misbehave or to be many."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

from support import wait_until

from underrun import protocol


def connect(path, **claims):
    connection = protocol.Connection(str(path), 60)
    connection.send({"type": "hello", "protocol": 1, "claims": claims})
    return connection


def report(connection, steps=10, step_s=0.1, **fields):
    progress = {"steps": steps, "step_seconds": steps * step_s, "recent_step_s": step_s}
    connection.send({"type": "report", "progress": {**progress, "stalled_s": 0}, **fields})


def send_file(connection, capture_id, kind, data):
    connection.send({"type": "file", "id": capture_id, "kind": kind, "size": len(data)})
    for chunk in protocol.chunks(data):
        connection.send_frame(chunk)


@contextlib.contextmanager
def registered(daemon):
    """This process as a job that has made steps. Yields its connection."""

    def is_listed():
        return any(p["pid"] == os.getpid() and p["steps"] for p in daemon.processes())

    with contextlib.closing(connect(daemon.socket)) as connection:
        report(connection)
        wait_until(is_listed, "the report")
        yield connection
    wait_until(lambda: not is_listed(), "the agent to leave")


def answer_capture(daemon, respond, ask=None):
    """Registers this process and has it captured. `respond` gets the connection and the id."""
    with ThreadPoolExecutor() as pool, registered(daemon) as connection:
        asked = pool.submit(ask or daemon.capture, os.getpid())
        respond(connection, connection.receive()["id"])
        return asked.result()
