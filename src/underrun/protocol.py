"""The frames that the daemon and its peers exchange over the Unix socket.

A frame is a kind, a length and a body: one JSON object with a `type`, or a chunk of a file. The
first message names the peer's `protocol`. Agents outlive daemon upgrades, so a field is only ever
added, with a default, and both sides ignore fields and messages that they do not know.
"""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator
from json import dumps, loads
from typing import Any

VERSION = 1
HEADER = struct.Struct("!BI")
MESSAGE, CHUNK = 1, 2
MAX_FRAME_BYTES = 256 * 1024
MAX_FILE_BYTES = 64 * 1024 * 1024
MAX_CAPTURE_STEPS = 1000
MAX_CAPTURE_S = 60.0
MAX_EVENTS = 200_000
"""Ten times the default budget. Stopping and saving this many holds the job for over a second."""
LONG_STEP_S = 0.5
"""Steps this long are not spent on sizing or warm-up when one of them will do."""

SYSTEM_SOCKET = "/run/underrun/underrun.sock"
SERVICE_USER = "underrun"
EXIT_DIRECTORY = "UNDERRUN_EXIT_DIRECTORY"
"""The variable by which `underrun profile` asks each process for its history as it exits."""
BOOTSTRAP_SUFFIX = ".d"
"""The bootstrap is published in a directory named as the socket, plus this."""

STEP_BUCKETS_S = (
    0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 120.0,
)  # fmt: skip
PHASES = ("data", "gc", "checkpoint", "compile", "evaluation")
STEP_COLUMNS = ("ended_at", "duration", *PHASES, "restart", "loader")
"""A row of the flight recorder, as little-endian doubles. `duration` includes every phase but
`evaluation`. `restart` is the part of `data` spent starting an epoch. `loader` is the index of
the loader waited for longest, or -1."""

CLAIMS = (
    "SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_JOB_ACCOUNT",
    "UNDERRUN_RUN_ID", "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
)  # fmt: skip
"""The variables that bear on a process's job. No others leave it."""

Message = dict[str, Any]
CREDENTIALS = struct.Struct("iII")


class ProtocolError(Exception):
    """The other side broke the protocol."""


def user_socket() -> str:
    return f"/tmp/underrun-{os.geteuid()}/underrun.sock"


def frame(kind: int, body: bytes) -> bytes:
    return HEADER.pack(kind, len(body)) + body


def chunks(data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), MAX_FRAME_BYTES):
        yield frame(CHUNK, data[start : start + MAX_FRAME_BYTES])


def parse_header(header: bytes) -> tuple[int, int]:
    """A frame's kind and length."""
    kind, length = HEADER.unpack(header)
    if kind not in (MESSAGE, CHUNK):
        raise ProtocolError("that is not underrun's protocol")
    if length > MAX_FRAME_BYTES:
        raise ProtocolError(f"a frame of {length} bytes is over the limit of {MAX_FRAME_BYTES}")
    return kind, length


def peer_credentials(connection: socket.SocketType) -> tuple[int, int]:
    """The pid and uid at the other end, by the kernel's word."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
    pid, uid, _ = CREDENTIALS.unpack(raw)
    return pid, uid


class Endpoint:
    """Sends and receives frames, blocking. Failures are OSError or ProtocolError."""

    def send_frame(self, data: bytes) -> None:
        raise NotImplementedError

    def _read_some(self, count: int) -> bytes:
        raise NotImplementedError

    def send(self, message: Message) -> None:
        self.send_frame(frame(MESSAGE, dumps(message).encode()))

    def receive(self) -> Message | bytes:
        kind, length = parse_header(self._read(HEADER.size))
        body = self._read(length)
        if kind == CHUNK:
            return body
        try:
            return dict(loads(body))
        except (TypeError, ValueError) as error:
            raise ProtocolError(f"a message is not a JSON object: {error}") from error

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self._read_some(count - len(data))):
                raise ConnectionResetError("the daemon closed the connection")
            data += more
        return data


class Connection(Endpoint):
    """A command's connection to the daemon."""

    def __init__(self, path: str, timeout_s: float) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(timeout_s)
        try:
            self.socket.connect(path)
        except OSError:
            self.socket.close()
            raise

    def send_frame(self, data: bytes) -> None:
        self.socket.sendall(data, socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self.socket.close()

    def _read_some(self, count: int) -> bytes:
        return self.socket.recv(count)
