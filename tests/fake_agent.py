"""Speaks the agent's protocol by hand, to misbehave or to be many."""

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
