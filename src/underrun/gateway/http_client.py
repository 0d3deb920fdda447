"""Requests to a daemon, a gateway or Prometheus, with failures in plain words."""

import asyncio
import contextlib
import io
import os
import resource
import socket
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec

from underrun.errors import UnderrunError
from underrun.settings import read_token
from underrun.settings.gateway import Daemons
from underrun.text import duration, printable, size
from underrun.web import tls

T = TypeVar("T")

MAX_ANSWER_BYTES = 16 * 2**20
MAX_REASON_CHARACTERS = 1000
STARTS_AT_ONCE, START_S = 64, 0.2
"""Requests begin this many at a time. Begun all at once on a busy machine, all would end late."""


class Failure(UnderrunError):
    """What went wrong, to follow the name of whoever was asked. `status` is any answer's."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(printable(reason[:MAX_REASON_CHARACTERS]))
        self.status = status


class HttpClient:
    """Sends requests inside `async with`. Making one reads its files, or raises `UsageError`."""

    def __init__(
        self, token_file: Path | None, context: ssl.SSLContext, timeout_s: float, max_bytes: int
    ) -> None:
        headers = {"Authorization": f"Bearer {read_token(token_file)}"} if token_file else {}
        self.credentials = headers, context
        self._timeout_s, self._max_bytes = timeout_s, max_bytes
        self._turns = asyncio.Semaphore(STARTS_AT_ONCE)

    @classmethod
    def to(cls, daemons: Daemons) -> "HttpClient":
        context = tls.for_client(daemons.ca_file, daemons.cert_file, daemons.key_file)
        return cls(daemons.token_file, context, daemons.timeout_s, MAX_ANSWER_BYTES)

    async def __aenter__(self) -> "HttpClient":
        # Every node of a job is asked at once, each over a connection of its own.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def ask(self, url: str, answer: type[T], body: object = None, extra_s: float = 0) -> T:
        """Posts the `body` if there is one, as JSON unless it is bytes."""
        data = await self.fetch(url, body, extra_s)
        try:
            return msgspec.json.decode(data, type=answer)
        except (ValueError, RecursionError) as error:
            raise Failure(f"gave a strange answer: {error}", 200) from None

    async def fetch(self, url: str, body: object = None, extra_s: float = 0) -> bytes:
        timeout_s = self._timeout_s + extra_s
        try:
            async with self._turn():
                status, data = await asyncio.wait_for(self._exchange(url, body), timeout_s)
        except asyncio.TimeoutError:
            raise Failure(f"did not answer in {duration(timeout_s)}") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise Failure(f"did not answer: {_cause(error)}") from None
        if status < 300:
            return data
        with contextlib.suppress(ValueError, RecursionError, KeyError):
            raise Failure(str(msgspec.json.decode(data, type=dict)["error"]), status)
        raise Failure(f"answered with HTTP status {status}", status)

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """A request gives up its turn after `START_S`, so that dead nodes hold nobody up."""
        await self._turns.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._turns.release)
            turn.callback(asyncio.get_running_loop().call_later(START_S, turn.close).cancel)
            yield

    async def _exchange(self, url: str, body: object) -> tuple[int, bytes]:
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        headers, context = self.credentials
        # Following a redirect would contact an address that nobody listed.
        async with self._session.request(
            "GET" if data is None else "POST",
            url,
            data=io.BytesIO(data) if data and len(data) > 2**20 else data,
            headers=headers,
            ssl=context,
            allow_redirects=False,
        ) as response:
            answer = bytearray()
            async for chunk in response.content.iter_any():
                answer += chunk
                if len(answer) > self._max_bytes:
                    raise Failure(f"answered with over {size(self._max_bytes)}", response.status)
            return response.status, bytes(answer)


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        detail = getattr(error.certificate_error, "verify_message", "")
        return f"its certificate is not trusted: {detail}"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed. Does it serve HTTPS?"
    if isinstance(error, aiohttp.ClientConnectorError):
        if isinstance(error.os_error, socket.gaierror):
            return "its name is unknown"
        return os.strerror(error.errno).lower() if error.errno else "no connection could be made"
    return "it closed the connection. Does it need HTTPS, or a client certificate?"
