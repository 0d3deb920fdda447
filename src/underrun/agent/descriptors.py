"""File descriptors that stay out of the job's way.

A job may close every descriptor and then open files of its own, which take the lowest numbers. So
the agent's descriptors move to high numbers before the job can run again, and each use first checks
that the number still names the same file.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from errno import EBADF
from itertools import tee
from os import O_CLOEXEC, O_RDONLY, close, fsencode, fstat, sysconf
from socket import AF_UNIX, SOCK_CLOEXEC, SOCK_NONBLOCK, SOCK_STREAM

from . import atomic

_HIGHEST = 1024
"""A higher number would make the kernel's table, which every fork copies, larger."""
_RESERVED = 16
_F_DUPFD_CLOEXEC = 1030  # Not every torch imports `fcntl`, and the agent adds no module to a job.
_libc = ctypes.PyDLL(None)  # Its calls keep the GIL.


class Descriptor:
    """Garbage collection never closes it, since by then the number may be the job's."""

    def __init__(self, create: Callable[..., int], *arguments: object) -> None:
        lowest = min(sysconf("SC_OPEN_MAX"), _HIGHEST) - _RESERVED
        created, to_close = tee(atomic.call(create, *arguments))
        moved = map(_libc.fcntl, created, [_F_DUPFD_CLOEXEC], [lowest])
        self._number: int = next(zip(moved, map(_libc.close, to_close)))[0]
        if self._number < 0:
            raise OSError("the file is missing, or the job has no descriptor to spare")
        self._identity = _identity(self._number)

    @classmethod
    def of_file(cls, path: str) -> Descriptor:
        return cls(_libc.open, fsencode(path), O_RDONLY | O_CLOEXEC)

    @classmethod
    def of_new_socket(cls) -> Descriptor:
        return cls(_libc.socket, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)

    def number(self) -> int:
        """Raises OSError if it has been closed, by the agent or by the job."""
        number = self._number
        if _identity(number) != self._identity:
            raise OSError(EBADF, "the job has closed the agent's descriptor")
        return number

    def close(self) -> None:
        try:
            number, self._number = self.number(), -1
            close(number)
        except OSError:
            self._number = -1


def _identity(number: int) -> tuple[int, int]:
    status = fstat(number)
    return status.st_dev, status.st_ino
