"""Tells systemd that the service is ready, and that it still lives."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable


def _notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with socket.socket(socket.AF_UNIX, kind) as link, contextlib.suppress(OSError):
            link.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


async def serve_until(stopping: asyncio.Event, healthy: Callable[[], bool] = lambda: True) -> None:
    """Says that the service is ready, and that it lives for as long as it is `healthy`."""
    watchdog = asyncio.create_task(_feed_watchdog(healthy))
    _notify("READY=1")
    await stopping.wait()
    _notify("STOPPING=1")
    watchdog.cancel()


async def _feed_watchdog(healthy: Callable[[], bool]) -> None:
    timeout_us = os.environ.get("WATCHDOG_USEC", "")
    while timeout_us.isdecimal() and int(timeout_us):
        if healthy():
            _notify("WATCHDOG=1")
        await asyncio.sleep(int(timeout_us) / 1e6 / 3)
