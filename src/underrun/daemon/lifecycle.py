"""Starts the daemon, reloads it on SIGHUP, and stops it."""

import asyncio
import contextlib
import logging
import resource
import signal
from pathlib import Path

from msgspec.structs import replace

from underrun import __version__, bootstrap, settings, systemd
from underrun.daemon import heap, http
from underrun.daemon.alerts import Alerts
from underrun.daemon.peers import Peers
from underrun.daemon.state import State
from underrun.daemon.webhook import Webhook, read_url
from underrun.errors import UnderrunError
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
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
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
        loop.add_signal_handler(signal.SIGHUP, _reload, state, server, webhook, config)
        await state.episodes.load()
        await alerts.load()
        peers = Peers(state)
        await peers.listen(initial.socket)
        stack.push_async_callback(peers.close)
        bootstrap.publish(initial.socket)
        stack.push_async_callback(server.close)
        state.listen = str(await server.listen(initial.listen, http.routes(state, alerts, webhook)))
        watchdog = systemd.feed_watchdog(lambda: http.is_healthy(state))
        chores = state.keep_cycling(), state.keep_house(), alerts.keep_saved()
        for work in (state.node.nvml.run(), *chores, watchdog):
            stack.push_async_callback(_end, asyncio.create_task(work))
        log.info("underrun %s listens on %s and %s", __version__, state.listen, initial.socket)
        systemd.notify("READY=1")
        await stopping.wait()
        systemd.notify("STOPPING=1")
    log.info("Stopped")


def _reload(state: State, server: Server, webhook: Webhook, config: Path | None) -> None:
    try:
        new = settings.load(config)
        webhook_url = read_url(new.webhook)
        server.reload(new.auth)
    except UnderrunError as error:
        state.settings_error = f"The settings were not reloaded. {error}"
        log.error("The old settings stay. %s", error)
        return
    kept = {name: getattr(state.settings, name) for name in NEED_A_RESTART}
    for name, value in kept.items():
        if getattr(new, name) != value:
            log.warning("`%s` changes only at a restart", name)
    state.configure(replace(new, **kept))
    webhook.url = webhook_url
    log.info("Reloaded the settings")


async def _end(task: "asyncio.Task[None]") -> None:
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
