"""Starts the daemon, reloads it on SIGHUP, and stops it."""

import asyncio
import contextlib
import logging
import resource
import signal
from pathlib import Path

from msgspec.structs import replace

from underrun import __version__, bootstrap, settings
from underrun.daemon import http, systemd
from underrun.daemon.peers import Peers
from underrun.daemon.state import State
from underrun.errors import UnderrunError

log = logging.getLogger(__name__)

NEED_A_RESTART = ("listen", "socket", "data_dir")


async def serve(initial: settings.Settings, config: Path | None) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    async with contextlib.AsyncExitStack() as stack:
        state = State(initial)
        stack.push_async_callback(state.close)
        loop.add_signal_handler(signal.SIGHUP, _reload, state, config)
        await state.episodes.load()
        peers = Peers(state)
        await peers.listen(initial.socket)
        stack.push_async_callback(peers.close)
        bootstrap.publish(initial.socket)
        stack.push_async_callback((await http.listen(state)).cleanup)
        watchdog = systemd.feed_watchdog(lambda: http.is_healthy(state))
        for work in (state.node.nvml.run(), state.keep_cycling(), state.keep_house(), watchdog):
            stack.push_async_callback(_end, asyncio.create_task(work))
        log.info("underrun %s listens on %s and %s", __version__, state.listen, initial.socket)
        systemd.notify("READY=1")
        await stopping.wait()
        systemd.notify("STOPPING=1")
    log.info("Stopped")


def _reload(state: State, config: Path | None) -> None:
    try:
        new = settings.load(config)
    except UnderrunError as error:
        state.settings_error = str(error)
        log.error("The old settings stay. %s", error)
        return
    kept = {name: getattr(state.settings, name) for name in NEED_A_RESTART}
    for name, value in kept.items():
        if getattr(new, name) != value:
            log.warning("`%s` changes only at a restart", name)
    state.configure(replace(new, **kept))
    log.info("Reloaded the settings")


async def _end(task: "asyncio.Task[None]") -> None:
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
