"""The HTTP server: metrics and health."""

import time

from aiohttp import web

from underrun.daemon.state import State
from underrun.errors import UnderrunError
from underrun.metrics import exposition

STALE_CYCLE_S = 10.0


def is_healthy(state: State) -> bool:
    """Whether the cycle runs. A source that is down is no reason to restart the daemon."""
    return state.cycled_at is not None and time.monotonic() - state.cycled_at < STALE_CYCLE_S


async def listen(state: State) -> web.AppRunner:
    async def metrics(_: web.Request) -> web.Response:
        body = exposition.render(state.snapshot(), dcgm_names=state.settings.metrics.dcgm_names)
        return web.Response(body=body, headers={"Content-Type": exposition.CONTENT_TYPE})

    async def health(_: web.Request) -> web.Response:
        if is_healthy(state):
            return web.Response(text="OK\n")
        return web.Response(text="The daemon's cycle is not running.\n", status=503)

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/-/healthy", health)
    app.router.add_get("/-/ready", health)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    address = state.settings.listen
    try:
        await web.TCPSite(runner, address.host, address.port).start()
    except OSError as error:
        await runner.cleanup()
        raise UnderrunError(
            f"Cannot listen on {address.host}:{address.port}: {error.strerror}. "
            "Stop what uses that address, or set `listen` to another."
        ) from error
    host, port = runner.addresses[0][:2]
    state.listen = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return runner
