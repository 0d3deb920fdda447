"""Runs the job as a child whose streams, signals and exit status are as if it ran alone."""

import asyncio
import contextlib
import os
import resource
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

import psutil

GRACE_S = 10.0
"""Between SIGTERM and SIGKILL."""
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED = (
    *_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2,
    signal.SIGALRM,
)  # fmt: skip


def start(command: Sequence[str], environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    """Raises `OSError` if it cannot be run. Once it has ended, signals cannot cost the verdict."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, the status would be lost.
    job = subprocess.Popen(command, env=environment, close_fds=False)  # Python's own still close.

    def forward(number: int, _frame: object) -> None:
        # The terminal sends these to the job too, and a second would interrupt its clean-up.
        if not (number in _FROM_THE_KEYBOARD and _is_in_the_foreground()):
            job.send_signal(number)

    for number in _FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, forward)
    return job


async def stop(job: "subprocess.Popen[bytes]") -> None:
    """A launcher gets the chance to end its ranks. A shell leaves its children behind."""
    leader = psutil.Process(job.pid)
    for group in ([leader], leader.children(recursive=True)):
        deadline = time.monotonic() + GRACE_S
        _signal(group, signal.SIGTERM)
        while any(map(_is_alive, group)) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        _signal(group, signal.SIGKILL)


def exit_as(status: int) -> NoReturn:
    """A negative status is a signal, by which a shell tells an interrupt from a failure."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the job's.
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    # With `sys.exit`, a stderr that cannot be flushed would turn the status into 120.
    os._exit(status if status >= 0 else 128 - status)


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):  # psutil refuses a pid that is another's by now.
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_in_the_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
