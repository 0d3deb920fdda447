"""The daemon's HTTP routes: metrics and health here, and those that need a token."""

import os
import time

from aiohttp import web

from underrun.daemon.alerts import Alerts
from underrun.daemon.api import Api
from underrun.daemon.control import Control
from underrun.daemon.pages import Pages
from underrun.daemon.shares import Shares
from underrun.daemon.state import State
from underrun.daemon.webhook import Webhook
from underrun.metrics import scrape
from underrun.records.jobs import Peer

STALE_CYCLE_S = 10.0


def needs_restart(state: State) -> str | None:
    """A fault that a restart may mend. A source that is down or a disk that hangs is not one."""
    if state.cycled_at is None or time.monotonic() - state.cycled_at > STALE_CYCLE_S:
        return "The daemon's cycle is not running."
    # systemd and the kubelet make the socket's directory anew, where the daemon may not.
    return None if state.socket_is_bound else state.socket_error


def routes(state: State, alerts: Alerts, webhook: Webhook) -> list[web.RouteDef]:
    async def metrics(request: web.Request) -> web.Response:
        dcgm_names = state.settings.metrics.dcgm_names
        return scrape.respond(request, scrape.registry_of(state.snapshot(), dcgm_names=dcgm_names))

    async def health(request: web.Request) -> web.Response:
        fault = needs_restart(state)
        if request.query.get("exclude") != "store":
            fault = fault or state.storage.thread.hang
        return web.Response(text=f"{fault or 'OK'}\n", status=503 if fault else 200)

    # Whoever holds a token sees every job.
    control = Control(state, Peer(os.getpid(), os.geteuid(), 0, "token", administrator=True))
    return [
        web.get("/metrics", metrics),
        web.get("/-/healthy", health),
        web.get("/-/ready", health),
        *Api(state, control, alerts).routes(),
        *Shares(state, control, alerts, webhook).routes(),
        *Pages(control).routes(),
    ]
