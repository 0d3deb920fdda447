"""The bytes of a file, whatever its compression and encoding."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from underrun.errors import UnderrunError
from underrun.text import size

MAX_TRACE_BYTES = 8 * 2**30
"""Of one file, uncompressed, with all the traces in it."""
MAX_XZ_MEMORY_BYTES = 256 * 2**20
"""`xz -9` needs 65 MiB to unpack."""
# Small enough that a piece and its decoded events stay in the processor's cache.
CHUNK_BYTES = 2**18


class Unreadable(UnderrunError):
    """A file cannot be read as a trace. The message completes a sentence that names the file."""


class Stream:
    """Reads chunks as a file that only goes forward. Damage ends it, and sets `broken`."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._held = io.BytesIO()
        self._position = 0
        self.broken = False

    def __iter__(self) -> Iterator[bytes]:
        """The rest, in chunks as they come, which spares copying them."""
        while (chunk := self._held.read()) or self._refill():
            self._position += len(chunk)
            if chunk:
                yield chunk

    def read(self, length: int) -> bytes:
        """Less than `length` only at the end."""
        data = self._held.read(length)
        while len(data) < length and self._refill():
            data += self._held.read(length - len(data))
        self._position += len(data)
        return data

    def unread(self, data: bytes) -> None:
        self._held = io.BytesIO(data + self._held.read())
        self._position -= len(data)

    def peek(self, length: int) -> bytes:
        self.unread(data := self.read(length))
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> int:
        if position < self._position:
            raise EOFError("a damaged archive points backwards")
        while self.read(min(position - self._position, CHUNK_BYTES)):
            pass
        return self._position

    def skip_padding(self) -> bool:
        """Reads past zero bytes. Returns whether anything follows them."""
        while chunk := self.read(io.DEFAULT_BUFFER_SIZE):
            if rest := chunk.lstrip(b"\0"):
                self.unread(rest)
                return True
        return False

    def _refill(self) -> bool:
        try:
            chunk = next(self._chunks, b"")
        except (EOFError, OSError, zlib.error):
            chunk, self.broken = b"", True
        self._held = io.BytesIO(chunk)
        return bool(chunk)


def decompressed(packed: Stream) -> Iterator[bytes] | Unreadable | Stream:
    """The stream's content, or why that cannot be had, or itself if it is not compressed."""
    head = packed.peek(8)
    try:  # Python is often built without bz2 or lzma, and then still reads gzip.
        if head.startswith(b"\x1f\x8b"):
            return _gzip_members(packed)
        if head.startswith(b"BZh"):
            import bz2

            return _members(packed, bz2.BZ2Decompressor, OSError)
        if head.startswith(b"\xfd7zXZ\0"):
            import lzma

            new = partial(lzma.LZMADecompressor, memlimit=MAX_XZ_MEMORY_BYTES)
            return _members(packed, new, lzma.LZMAError)
    except ImportError as error:
        return Unreadable(f"needs {error.name}, which this Python lacks. Unpack it first.")
    if head.startswith((b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!\x1a")):
        return Unreadable("is packed with zstd, 7z or RAR, which are not read. Unpack it first.")
    return packed


def _gzip_members(packed: Stream) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=packed, mode="rb") as file:
        # Unlike `read`, `read1` hands over all that precedes a break in the stream.
        yield from iter(partial(file.read1, CHUNK_BYTES), b"")
    if packed.broken:
        raise EOFError


def _members(packed: Stream, new: Callable[[], Any], damage: type[Exception]) -> Iterator[bytes]:
    """`BZ2File` and `LZMAFile` would pass over a damaged second member silently."""
    while packed.skip_padding():
        member = new()
        while not member.eof:
            data = b""
            if member.needs_input and not (data := packed.read(io.DEFAULT_BUFFER_SIZE)):
                raise EOFError
            try:
                yield member.decompress(data, CHUNK_BYTES)
            except damage as error:
                raise EOFError from error
        packed.unread(member.unused_data)
    if packed.broken:
        raise EOFError


def as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    encoding = json.detect_encoding(first)
    chunks = chain([first.removeprefix(codecs.BOM_UTF8)], chunks)
    if encoding.startswith("utf-8"):  # Not decoded, so that damage is seen and reported.
        return chunks
    return map(str.encode, codecs.iterdecode(chunks, encoding, "replace"))


def check_size(count: int) -> None:
    if count > MAX_TRACE_BYTES:
        raise Unreadable(
            f"is larger than the limit of {size(MAX_TRACE_BYTES)} uncompressed. "
            "Record fewer steps, or give each trace as a file of its own."
        )
