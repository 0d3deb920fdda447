"""An HTTP server on which every route but metrics and health needs a token."""

import asyncio
import logging
import ssl
from collections.abc import Iterable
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
STRANGER_RATE = 1, 30
"""The same without a valid token. It is counted apart, so that strangers lock nobody out."""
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
    """Making one reads its token and TLS files, and raises `UsageError` if they will not do."""

    def __init__(self, auth: Auth, security: Tls) -> None:
        self.tokens = read_tokens(auth)
        self._context: ssl.SSLContext | None = tls.for_server(security)
        self._security = security
        self._rates = Rates()
        self._runner: web.AppRunner | None = None

    def reload(self, auth: Auth) -> None:
        """Takes new tokens and a renewed certificate: both, or on an error neither."""
        trial = Server(auth, self._security)
        if self._context and self._security.cert_file:
            tls.load_certificate(self._context, self._security.cert_file, self._security.key_file)
        self.tokens = trial.tokens

    async def listen(self, address: Address, routes: Iterable[web.RouteDef]) -> Address:
        """Returns the address that it got."""
        app = web.Application(middlewares=[self._guard])
        app.add_routes(routes)
        log.addFilter(_is_not_the_clients_fault)
        log.addFilter(_explain_a_cut_answer)
        self._runner = web.AppRunner(
            app,
            access_log=None,
            logger=log,
            shutdown_timeout=1,
            keepalive_timeout=IDLE_TIMEOUT_S,
            auto_decompress=False,  # A small body could inflate past any limit.
        )
        await self._runner.setup()
        try:
            await web.SockSite(self._runner, Listener(address), ssl_context=self._context).start()
        except OSError as error:
            raise UnderrunError(
                f"Cannot listen on {address}: {error.strerror}. "
                "Stop what uses that address, or set `listen` to another."
            ) from error
        return Address(*self._runner.addresses[0][:2])

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()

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
        if not self._rates.allows((role, request.remote), *(TOKEN_RATE if role else STRANGER_RATE)):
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
    body = bytearray()
    deadline = asyncio.get_running_loop().time() + BODY_TIMEOUT_S
    while chunk := await read_chunk(request, max_bytes, deadline):
        body += chunk
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except (ValueError, RecursionError) as error:
        fault = printable(str(error)[:300])
        raise Refusal(400, f"The body is not the JSON that this route takes: {fault}.") from None


async def read_chunk(request: web.Request, max_bytes: int, deadline: float) -> bytes:
    """More of the body, or nothing at its end. The `deadline` is on the loop's clock."""
    if max(request.content_length or 0, request.content.total_bytes) > max_bytes:
        raise Refusal(
            413, f"The body is over {size(max_bytes)}. For alerts, set the receiver's max_alerts."
        )
    left_s = deadline - asyncio.get_running_loop().time()
    try:
        return await asyncio.wait_for(request.content.readany(), left_s)
    except asyncio.TimeoutError:
        raise Refusal(408, "The body took too long to arrive. Send it again.") from None
    except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
        raise Refusal(400, "The body was cut short or damaged. Send it again.") from None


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


def _explain_a_cut_answer(record: logging.LogRecord) -> bool:
    """An error after the headers have left closes the connection, and needs no traceback."""
    if record.exc_info and isinstance(error := record.exc_info[1], UnderrunError):
        record.msg, record.args, record.exc_info = "An answer was cut short. %s", (error,), None
    return True


def _is_not_the_clients_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each malformed request, with which anybody could fill a disk."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
