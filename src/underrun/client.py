"""Asks the daemon, over its socket."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from underrun import protocol
from underrun.errors import UnderrunError
from underrun.records.messages import Command, TakeCapture
from underrun.settings.paths import find_socket

TIMEOUT_S = 30.0
T = TypeVar("T")


class DaemonUnreachable(UnderrunError):
    """The daemon gave no answer. Any other error from here is its refusal of the request."""


def ask(socket: Path | None, command: Command, answer: type[T]) -> T:
    return msgspec.json.decode(b"".join(stream(socket, command)), type=answer)


def stream(socket: Path | None, command: Command) -> Iterator[bytes]:
    path = find_socket(socket)
    try:
        connection = protocol.Connection(str(path), TIMEOUT_S)
    except OSError as error:
        raise DaemonUnreachable(
            f"No daemon answers at {path} ({error.strerror or error}). "
            "Start one with `underrun serve`, or name its socket with --socket."
        ) from error
    try:
        if isinstance(command, TakeCapture):
            connection.socket.settimeout(None)  # Steps can take minutes. The daemon bounds it.
        connection.send({**msgspec.to_builtins(command), "protocol": protocol.VERSION})
        while isinstance(frame := connection.receive(), bytes):
            yield frame
    except (OSError, protocol.ProtocolError) as error:
        raise DaemonUnreachable(
            f"The daemon at {path} stopped answering ({error}). See its log, and try again."
        ) from error
    finally:
        connection.close()
    if frame.get("type") != "done":
        raise UnderrunError(str(frame.get("reason")))
