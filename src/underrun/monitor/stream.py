"""The monitor's end of one connection, and the limits that it holds a peer to."""

import asyncio
import time
from typing import Any

import msgspec

from underrun import protocol
from underrun.protocol import CHUNK, MESSAGE, ProtocolError
from underrun.rates import Rate
from underrun.text import without_lone_surrogates

MAX_MESSAGE_BYTES = 16 * 1024
FRAME_TIMEOUT_S = 10.0
"""For a frame to arrive once it is due, or for a peer to take what we send."""
MESSAGES_PER_S = 20
MESSAGE_BURST = 200
"""An agent's reports queue up while the daemon is stopped."""


class PeerStream:
    """Frames in and out. Raises `ProtocolError` to refuse, and `ConnectionError` at the end."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.opened_at = time.monotonic()
        self._reader, self._writer = reader, writer
        self._rate = Rate(MESSAGES_PER_S, MESSAGE_BURST)

    async def message(self, may_idle: bool = False) -> bytes:
        """With `may_idle`, the time limit begins only with the message's first byte."""
        begun = await self._reader.read(1) if may_idle else b""
        if not self._rate.allows():
            raise ProtocolError(f"over {MESSAGES_PER_S} messages a second")
        return await self._frame(MESSAGE, MAX_MESSAGE_BYTES, begun)

    async def chunk(self, left_bytes: int) -> bytes:
        """Only the last may be short, or tiny ones could keep the loop busy."""
        body = await self._frame(CHUNK, left_bytes)
        if len(body) < min(left_bytes, protocol.MAX_FRAME_BYTES):
            raise ProtocolError("a chunk is shorter than it should be")
        return body

    def send(self, message: protocol.Message) -> None:
        """Never waits, so it is for small messages."""
        if self._writer.transport.get_write_buffer_size() > protocol.MAX_FRAME_BYTES * 2:
            self._writer.transport.abort()  # It never reads.
        elif not self._writer.is_closing():
            self._writer.write(protocol.frame(MESSAGE, msgspec.json.encode(message)))

    async def send_chunks(self, data: bytes) -> None:
        for chunk in protocol.chunks(data):
            self._writer.write(chunk)
            try:
                await asyncio.wait_for(self._writer.drain(), FRAME_TIMEOUT_S)
            except asyncio.TimeoutError:
                raise ConnectionAbortedError("the peer does not read") from None

    def close(self) -> None:
        """What is still unsent gets a moment to leave, but a peer cannot hold us by not reading."""
        self._writer.close()
        if self._writer.transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(FRAME_TIMEOUT_S, self._drop_what_is_unsent)

    def _drop_what_is_unsent(self) -> None:
        if self._writer.transport.get_write_buffer_size():
            self._writer.transport.abort()

    async def _frame(self, expected: int, limit: int, begun: bytes = b"") -> bytes:
        # Cheaper than `wait_for`, which makes a task for each of the many reports.
        late = ProtocolError(f"a frame took over {FRAME_TIMEOUT_S:.0f} s to arrive")
        loop = asyncio.get_running_loop()
        timer = loop.call_later(FRAME_TIMEOUT_S, self._reader.set_exception, late)
        try:
            header = begun + await self._reader.readexactly(protocol.HEADER.size - len(begun))
            kind, length = protocol.parse_header(header)
            if kind != expected:
                raise ProtocolError("a chunk came in place of a message, or the reverse")
            if length > limit:
                raise ProtocolError(f"a frame of {length} bytes is over the limit of {limit}")
            return await self._reader.readexactly(length)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("the peer has gone") from None
        finally:
            timer.cancel()


def decode(body: bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(without_lone_surrogates(body), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"a malformed message: {error}") from None
