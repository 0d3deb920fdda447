"""An HTTP server on which every route but metrics and health needs a token."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from underrun.errors import NoAnswer, UnderrunError
from underrun.rates import Rates
from underrun.settings import Address
from underrun.settings.schema import Auth, Tls
from underrun.text import printable, size
from underrun.web import tls
from underrun.web.access import read_tokens, role_of
from underrun.web.listener import Listener

log = logging.getLogger(__name__)
T = TypeVar("T")

OPEN_PATHS = ("/metrics", "/-/healthy", "/-/ready")
MAX_BODY_BYTES = 2**20
BODY_TIMEOUT_S = 10.0
IDLE_TIMEOUT_S = 330.0
"""Longer than Prometheus and Alertmanager keep an idle connection, so that they close it first."""
TOKEN_RATE = 50, 500
"""Requests a second, and the burst, for one token from one address."""
NO_TOKEN_RATE = 1, 30
"""The same without a valid token. It is counted apart, so that guessing locks nobody out."""
_PRIVATE = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class Refusal(UnderrunError):
    """An error with its HTTP status. `NoAnswer` is answered with 503, and any other with 500."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Server:
    """Guards and serves routes. Making one reads token and TLS files, or raises `UsageError`."""

    def __init__(self, auth: Auth, security: Tls) -> None:
        self.tokens = read_tokens(auth)
        self._context = tls.for_server(security)
        self._security = security
        self._rates = Rates()

    def reload(self, auth: Auth) -> None:
        """Takes new tokens and a renewed certificate: both, or on an error neither."""
        trial = Server(auth, self._security)
        if self._context and self._security.cert_file:
            tls.load_certificate(self._context, self._security.cert_file, self._security.key_file)
        self.tokens = trial.tokens

    @contextlib.asynccontextmanager
    async def listening(
        self, address: Address, routes: list[web.RouteDef]
    ) -> AsyncIterator[Address]:
        """Gives the address that it got."""
        app = web.Application(middlewares=[self._guard])
        app.add_routes(routes)
        log.addFilter(_drop_needless_tracebacks)
        runner = web.AppRunner(
            app,
            access_log=None,
            logger=log,
            shutdown_timeout=1,
            keepalive_timeout=IDLE_TIMEOUT_S,
            auto_decompress=False,  # A small body could inflate past any limit.
        )
        await runner.setup()
        try:
            await web.SockSite(runner, Listener(address), ssl_context=self._context).start()
            yield Address(*runner.addresses[0][:2])
        finally:
            await runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in OPEN_PATHS:
            return await handler(request)
        try:
            self._admit(request)
            response = await handler(request)
        except Refusal as refusal:
            response = _refuse(request, refusal.status, str(refusal))
        except UnderrunError as error:
            response = _refuse(request, 503 if isinstance(error, NoAnswer) else 500, str(error))
        except web.HTTPClientError as error:
            message = f"There is no route {request.method} {printable(request.path)}."
            response = _refuse(request, error.status, message)
        response.headers.update(_PRIVATE)
        return response

    def _admit(self, request: web.Request) -> None:
        if not self.tokens:
            raise Refusal(
                404,
                "Only /metrics and /-/healthy are served, as no token is set. "
                "Set auth.read_token_file or auth.control_token_file.",
            )
        role = role_of(request.headers.get("Authorization", ""), self.tokens)
        if not self._rates.allows((role, request.remote), *(TOKEN_RATE if role else NO_TOKEN_RATE)):
            raise Refusal(429, "Too many requests. Try again in a second.")
        if role is None:
            raise Refusal(
                401,
                "The token is missing or wrong. Send `Authorization: Bearer TOKEN`, "
                "or in a browser give the read token as the password.",
            )
        if role != "control" and request.method not in ("GET", "HEAD"):
            raise Refusal(403, "This needs the control token, as `Authorization: Bearer TOKEN`.")


def json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value) + b"\n"
    return web.Response(body=body, status=status, content_type="application/json")


async def read_json(request: web.Request, kind: type[T], max_bytes: int = MAX_BODY_BYTES) -> T:
    body = b"".join([chunk async for chunk in read_chunks(request, max_bytes, BODY_TIMEOUT_S)])
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except (ValueError, RecursionError) as error:
        fault = printable(str(error)[:300])
        raise Refusal(400, f"The body is not the JSON that this route takes: {fault}.") from None


async def read_chunks(request: web.Request, max_bytes: int, limit_s: float) -> AsyncIterator[bytes]:
    """The body, which must arrive whole within `limit_s`."""
    deadline = time.monotonic() + limit_s
    while max(request.content_length or 0, request.content.total_bytes) <= max_bytes:
        try:
            chunk = await asyncio.wait_for(request.content.readany(), deadline - time.monotonic())
        except asyncio.TimeoutError:
            raise Refusal(408, "The body took too long to arrive. Send it again.") from None
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
            raise Refusal(400, "The body was cut short or damaged. Send it again.") from None
        if not chunk:
            return
        yield chunk
    advice = "For alerts, set the receiver's max_alerts."
    raise Refusal(413, f"The body is over {size(max_bytes)}. {advice}")


def _refuse(request: web.Request, status: int, message: str) -> web.Response:
    for_a_browser = not request.path.startswith("/api/")
    if for_a_browser:
        response = web.Response(text=f"{message}\n", status=status)
    else:
        response = json_response({"error": message}, status)
    if status == 401:
        scheme = "Basic" if for_a_browser else "Bearer"
        response.headers["WWW-Authenticate"] = f'{scheme} realm="underrun"'
    if status == 429:
        response.headers["Retry-After"] = "1"
    return response


def _drop_needless_tracebacks(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, UnderrunError):  # Raised after the headers left, it closed the connection.
        record.msg, record.args, record.exc_info = "An answer was cut short. %s", (error,), None
    # aiohttp logs a traceback for each malformed request, with which anybody could fill a disk.
    return not isinstance(error, HttpProcessingError)
