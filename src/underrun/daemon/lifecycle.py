"""Starts the daemon, reloads it on SIGHUP, and stops it."""

import asyncio
import contextlib
import logging
import resource
import signal
from pathlib import Path

from msgspec.structs import replace

from underrun import __version__, systemd
from underrun.daemon import heap, http
from underrun.daemon.alerts import Alerts
from underrun.daemon.peers import Peers
from underrun.daemon.socket_keeper import SocketKeeper
from underrun.daemon.state import State
from underrun.daemon.webhook import Webhook, read_url
from underrun.disk_thread import DiskThread
from underrun.errors import NoAnswer, UnderrunError
from underrun.monitor import settings
from underrun.web.server import Server

log = logging.getLogger(__name__)

NEED_A_RESTART = ("listen", "socket", "data_dir", "tls")


def check(chosen: settings.Settings) -> tuple[Server, str | None]:
    """Reads the files that the settings name. Returns the server, and the webhook's URL."""
    return Server(chosen.auth, chosen.tls), read_url(chosen.webhook)


async def serve(initial: settings.Settings, config: Path | None, warning: str | None) -> None:
    if warning:
        log.warning("%s", warning)
    server, webhook_url = check(initial)
    heap.settle()
    loop, stopping, reloading = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    async with contextlib.AsyncExitStack() as stack:
        state = State(initial)
        state.settings_error = warning
        stack.push_async_callback(state.close)
        alerts, webhook = Alerts(state), Webhook(state, webhook_url)
        stack.push_async_callback(webhook.close)
        loop.add_signal_handler(signal.SIGHUP, reloading.set)
        opening = asyncio.create_task(_open_store(state, alerts, stopping))
        stack.push_async_callback(_end, opening)
        with contextlib.suppress(NoAnswer):  # All else starts, and the store opens when it can.
            await state.storage.thread.unless_hung(asyncio.shield(opening))
        peers = Peers(state)
        stack.push_async_callback(peers.close)
        socket_keeper = SocketKeeper(state, peers.serve)
        stack.push_async_callback(socket_keeper.close)
        await socket_keeper.open()
        stack.push_async_callback(server.close)
        state.listen = str(await server.listen(initial.listen, http.routes(state, alerts, webhook)))
        watchdog = systemd.feed_watchdog(lambda: not http.needs_restart(state))
        for work in (
            state.node.nvml.run(),
            state.keep_cycling(),
            state.keep_surveying(),
            state.keep_house(),
            socket_keeper.keep(),
            _keep_reloading(state, server, webhook, config, reloading),
            watchdog,
        ):
            stack.push_async_callback(_end, asyncio.create_task(work))
        log.info("underrun %s listens on %s and %s", __version__, state.listen, initial.socket)
        systemd.notify("READY=1")
        await stopping.wait()
        systemd.notify("STOPPING=1")
    log.info("Stopped")


async def _open_store(state: State, alerts: Alerts, stopping: asyncio.Event) -> None:
    try:
        await state.storage.open()
    except Exception:
        stopping.set()  # A store that is refused ends the daemon, however late it answers.
        raise
    await state.causes.load()
    await alerts.load()
    await state.episodes.load()  # Last, as it lets captures begin unasked.


async def _keep_reloading(
    state: State, server: Server, webhook: Webhook, config: Path | None, asked: asyncio.Event
) -> None:
    def read_files() -> tuple[settings.Settings, str | None]:
        new = settings.load(config)
        return new, check(replace(new, tls=state.settings.tls))[1]

    subject = "The disk with the settings file, or with a file that it names,"
    thread = DiskThread(subject, state.settings.data_dir_timeout_s)
    while await asked.wait():
        asked.clear()
        try:
            new, webhook_url = await thread.run(read_files)
            server.reload(new.auth)  # On the loop, which shares its TLS context.
        except UnderrunError as error:
            state.settings_error = f"The settings were not reloaded. {error}"
            log.error("The old settings stay. %s", error)
        else:
            webhook.url = webhook_url
            _apply(state, new)


def _apply(state: State, new: settings.Settings) -> None:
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
