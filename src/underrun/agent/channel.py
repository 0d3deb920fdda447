"""The agent's connection to the daemon. Only the agent's thread uses it."""

from __future__ import annotations

import contextlib
import os
from _socket import socket  # Libraries that forbid or reroute sockets patch only `socket`.
from os import geteuid, read, stat, write
from pwd import getpwnam
from select import POLLIN, POLLOUT

from .. import protocol
from . import thread
from .descriptors import Descriptor

TIMEOUT_S = 10.0


class Channel(protocol.Endpoint):
    def __init__(self, descriptor: Descriptor) -> None:
        self._descriptor = descriptor

    def wait_for_message(self, seconds: float) -> bool:
        return thread.wait(seconds, self._descriptor.number(), POLLIN)

    def send_frame(self, data: bytes) -> None:
        """A broken pipe cannot kill the job, since this thread blocks SIGPIPE."""
        left = memoryview(data)
        while left:
            try:
                left = left[write(self._descriptor.number(), left) :]
            except BlockingIOError:
                self._wait_until_ready(POLLOUT)

    def close(self) -> None:
        self._descriptor.close()

    def _read_some(self, count: int) -> bytes:
        self._wait_until_ready(POLLIN)
        return read(self._descriptor.number(), count)

    def _wait_until_ready(self, events: int) -> None:
        if not thread.wait(TIMEOUT_S, self._descriptor.number(), events):
            raise TimeoutError("the daemon does not answer")


def connect() -> Channel | None:
    """To the first daemon that answers and is run by a trusted user."""
    for path in _socket_paths():
        descriptor = Descriptor.of_new_socket()
        with contextlib.suppress(OSError):
            if _is_trusted(_connect(descriptor, path)):
                return Channel(descriptor)
        descriptor.close()
    return None


def _connect(descriptor: Descriptor, path: str) -> int:
    """Returns the uid at the other end."""
    borrowed = socket(fileno=descriptor.number())
    try:
        borrowed.setblocking(False)  # Whatever default timeout the job has set.
        borrowed.connect(path)
        return protocol.peer_credentials(borrowed)[1]
    finally:
        borrowed.detach()


def _socket_paths() -> list[str]:
    if named := os.environ.get("UNDERRUN_SOCKET"):
        return [named]
    published = __file__.rsplit("/", 3)[0]
    if published.endswith(protocol.BOOTSTRAP_SUFFIX):
        return [published.removesuffix(protocol.BOOTSTRAP_SUFFIX)]
    return [protocol.SYSTEM_SOCKET, protocol.user_socket()]


def _is_trusted(uid: int) -> bool:
    """A container may not know the service user by name, but it owns the code that is running."""
    with contextlib.suppress(OSError):
        if uid in (0, geteuid()) or uid == stat(__file__).st_uid:
            return True
    with contextlib.suppress(KeyError):
        return uid == getpwnam(protocol.SERVICE_USER).pw_uid
    return False
