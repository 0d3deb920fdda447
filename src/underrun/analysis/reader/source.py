"""The bytes of a trace file, whatever its compression and encoding."""

import codecs
import gzip
import os
import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path

from underrun.errors import UnderrunError
from underrun.text import size

MAX_TRACE_BYTES = 8 * 2**30
# Small enough that a piece and its decoded events stay in the processor's cache.
CHUNK_BYTES = 2**18
_GZIP_MAGIC = b"\x1f\x8b"


class Unreadable(UnderrunError):
    """A file cannot be read as a trace. The message completes a sentence that names the file."""


class Source:
    """Iterates over a file as chunks of UTF-8, and tells `advance` of the bytes read from disk."""

    def __init__(self, path: Path, advance: Callable[[int], None]) -> None:
        self._path = path
        self._advance = advance
        self.broken = False
        """Whether the compressed stream was damaged or ended early."""

    def __iter__(self) -> Iterator[bytes]:
        try:
            with self._path.open("rb") as file:
                _check_size(os.fstat(file.fileno()).st_size)
                yield from _as_utf8(self._decompressed(file))
        except OSError as error:
            raise Unreadable(f"cannot be read: {error.strerror}. Check the path.") from error

    def _decompressed(self, file: BufferedReader) -> Iterator[bytes]:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        total = position = 0
        try:
            # Unlike `read`, `read1` hands over all that precedes a break in the stream.
            while chunk := stream.read1(CHUNK_BYTES):
                total += len(chunk)
                _check_size(total)
                if file.seekable():
                    self._advance(file.tell() - position)
                    position = file.tell()
                yield chunk
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.broken = True


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        decode = codecs.getincrementaldecoder("utf-16")("replace").decode
        yield decode(first).encode()
        yield from (decode(chunk).encode() for chunk in chunks)
    else:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from chunks


def _check_size(count: int) -> None:
    if count > MAX_TRACE_BYTES:
        raise Unreadable(
            f"is larger than the limit of {size(MAX_TRACE_BYTES)} uncompressed. Record fewer steps."
        )
