"""Datagrams between the agent's threads in a job and in its DataLoader workers.

An abstract address needs no file and no inherited descriptor, so it serves every way of starting a
worker. Anybody may write to one, so only messages from the job's own user are read.
"""

from __future__ import annotations

import ctypes
import struct
from _socket import AF_UNIX, CMSG_SPACE, SO_PASSCRED, SOCK_CLOEXEC, SOCK_DGRAM, SOL_SOCKET, socket
from collections.abc import Callable
from json import dumps, loads
from os import getpid, getuid, stat
from select import POLLIN
from typing import Any

from ..protocol import CREDENTIALS
from . import thread
from .descriptors import Descriptor

_MAX_BYTES = 65_536
_libc = ctypes.PyDLL(None)


class Mailbox:
    """It never blocks. Failures are OSError, and ConnectionRefusedError if nobody listens."""

    def __init__(self, name: str) -> None:
        # Containers may share their network, and so these addresses, but not their pids.
        self._prefix = f"\0underrun-{stat('/proc/self/ns/pid').st_ino}"
        self._descriptor = Descriptor(_libc.socket, AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)
        try:
            self._use(socket.setsockopt, SOL_SOCKET, SO_PASSCRED, 1)
            self._use(socket.bind, f"{self._prefix}-{name}-{getpid()}")
        except OSError:
            self.close()
            raise

    def send(self, name: str, pid: int, message: object) -> None:
        address = f"{self._prefix}-{name}-{pid}"
        self._use(socket.sendto, dumps(message).encode(), address)

    def wait(self, seconds: float) -> bool:
        return thread.wait(seconds, self._descriptor.number(), POLLIN)

    def receive(self) -> tuple[int, Any] | None:
        """The sender's pid and its message. `None` if there is none, or it is a stranger's."""
        room = CMSG_SPACE(CREDENTIALS.size)  # And none for descriptors.
        try:
            data, ancillary, _, _ = self._use(socket.recvmsg, _MAX_BYTES, room)
            pid, uid, _ = CREDENTIALS.unpack(ancillary[0][2])
            return (pid, loads(data)) if uid == getuid() else None
        except (BlockingIOError, IndexError, ValueError, struct.error):
            return None

    def close(self) -> None:
        self._descriptor.close()

    def _use(self, method: Callable[..., Any], *arguments: object) -> Any:
        borrowed = socket(AF_UNIX, SOCK_DGRAM, 0, self._descriptor.number())
        try:
            borrowed.setblocking(False)  # Whatever default timeout the job has set.
            return method(borrowed, *arguments)
        finally:
            borrowed.detach()
