"""Opens a file down to the traces in it, through compression, tar and zip. Nothing is extracted."""

import os
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from pathlib import Path, PurePath
from typing import IO, Any, cast

from underrun.analysis.reader import source
from underrun.analysis.reader.source import Stream, Unreadable
from underrun.text import size

ARCHIVE_SUFFIXES = (".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".zip")
SUFFIXES = (".json", ".gz", ".bz2", ".xz", ".zst", *ARCHIVE_SUFFIXES)
MAX_MEMBERS = 10_000
"""Of one file: the entries of its archives, and the traces that follow another."""
MAX_LAYERS = 5
"""Archives and compressions around a trace. A zip of a `.tar.gz` of `.json.gz` files has four."""
MAX_INDEX_BYTES = 4 * 2**20
"""A zip's directory or a tar entry's header, which the standard library holds in memory."""
_UNPACK = "Unpack it, and name the folder that has the traces."
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_ZIP_ENCRYPTED = 0x1
_ZIP_DAMAGE = (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError)
_TAR_DAMAGE = (tarfile.TarError, EOFError, ValueError, IndexError, RecursionError)


class Damaged(Unreadable):
    """An archive that was read only in part."""

    def __init__(self) -> None:
        super().__init__("is cut short or damaged, so traces may be missing. Copy it again.")


Member = tuple[PurePath, Stream | Unreadable]
"""A path inside the file, which is empty for the file itself, and what is there."""


def may_be_trace(path: PurePath) -> bool:
    """macOS adds a `._` file beside each one that it copies or packs."""
    from_macos = path.name.startswith("._") or "__MACOSX" in path.parts
    return path.suffix.lower() in SUFFIXES and not from_macos


class Unpacker:
    """Iterates over a file's members, each of which can be read only until the next is asked for.

    Raises `Unreadable` if the file cannot be read, or passes a limit. `advance` is told of the
    bytes read from disk.
    """

    def __init__(self, path: Path, advance: Callable[[int], None]) -> None:
        self._path, self._advance = path, advance
        self._members = 0
        self._bytes_by_layer: Counter[int] = Counter()

    def __iter__(self) -> Iterator[Member]:
        with _explained(), self._path.open("rb") as file:
            source.check_size(os.fstat(file.fileno()).st_size)
            if file.seekable() and file.peek(4).startswith(_ZIP_MAGIC):
                yield from self._zip(file)
            else:
                yield from self._open(PurePath(), self._disk_chunks(file), 0)

    def count_members(self, count: int = 1) -> None:
        self._members += count
        if self._members > MAX_MEMBERS:
            raise Unreadable(f"holds more than the limit of {MAX_MEMBERS:,} members. {_UNPACK}")

    def _disk_chunks(self, file: IO[bytes]) -> Iterator[bytes]:
        with _explained():  # Or the stream would take a failing disk for a damaged file.
            while chunk := file.read(source.CHUNK_BYTES):
                self._advance(len(chunk))
                yield chunk

    def _limited(self, chunks: Iterator[bytes], layer: int) -> Iterator[bytes]:
        for chunk in chunks:
            self._bytes_by_layer[layer] += len(chunk)
            source.check_size(self._bytes_by_layer[layer])
            yield chunk

    def _open(self, path: PurePath, chunks: Iterator[bytes], layer: int) -> Iterator[Member]:
        stream = Stream(self._limited(chunks, layer))
        if layer > MAX_LAYERS:
            raise Unreadable(f"is packed in more than the limit of {MAX_LAYERS} layers. {_UNPACK}")
        if _is_tar(stream):
            yield from self._tar(path, stream, layer + 1)
        elif stream.peek(4) in _ZIP_MAGIC:  # Its directory is at its end.
            yield path, Unreadable(f"is a zip inside another file or a pipe. {_UNPACK}")
        elif isinstance(content := source.decompressed(stream), Stream | Unreadable):
            yield path, content
        else:
            yield from self._open(path, content, layer + 1)

    def _tar(self, path: PurePath, stream: Stream, layer: int) -> Iterator[Member]:
        try:
            while stream.skip_padding():  # `cat` may have joined several.
                for archive, entry in _tar_entries(stream):
                    self.count_members()
                    source.check_size(entry.size)
                    name = path / entry.name.lstrip("/")
                    if entry.isdir() or not may_be_trace(name):
                        continue
                    if entry.isfile():
                        chunks = _member_chunks(partial(archive.extractfile, entry))
                        yield from self._open(name, chunks, layer)
                    else:
                        yield name, Unreadable("is only a link. Pack it with `tar -h`.")
        except _TAR_DAMAGE:
            stream.broken = True
        if stream.broken:
            yield path, Damaged()

    def _zip(self, file: IO[bytes]) -> Iterator[Member]:
        reader = _IndexReader(file)
        try:
            archive = zipfile.ZipFile(cast(IO[bytes], reader))
        except _ZIP_DAMAGE:
            raise Unreadable("is a zip that is cut short or damaged. Copy it again.") from None
        reader.allowed_bytes = inf
        self.count_members(len(archive.filelist))
        # Some Windows programs separate folders with backslashes.
        named = [(PurePath(e.filename.replace("\\", "/").lstrip("/")), e) for e in archive.filelist]
        wanted = [(n, e) for n, e in named if may_be_trace(n) and not e.is_dir()]
        source.check_size(sum(entry.file_size for _, entry in wanted))
        for name, entry in wanted:
            # The standard library puts no bound on what a chunk of any other method unpacks to.
            usual = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if usual and not entry.flag_bits & _ZIP_ENCRYPTED:
                yield from self._open(name, _member_chunks(partial(archive.open, entry)), 1)
            else:
                yield name, Unreadable(f"is encrypted, or is not deflated. {_UNPACK}")
            self._advance(entry.compress_size)


class _IndexReader:
    """A file for `tarfile` and `zipfile`, which limits the index that they read into memory."""

    def __init__(self, file: IO[bytes] | Stream) -> None:
        self._file = file
        self.allowed_bytes: float = MAX_INDEX_BYTES
        self.last_read = b""

    def __getattr__(self, name: str) -> object:
        return getattr(self._file, name)

    def seekable(self) -> bool:
        return True

    def read(self, length: int = -1) -> bytes:
        self.allowed_bytes -= max(length, 0)
        if self.allowed_bytes < 0:
            limit = size(MAX_INDEX_BYTES)
            raise Unreadable(f"has an index larger than the limit of {limit}. {_UNPACK}")
        self.last_read = self._file.read(MAX_INDEX_BYTES if length < 0 else length)
        return self.last_read


def _is_tar(stream: Stream) -> bool:
    try:
        tarfile.TarInfo.frombuf(stream.peek(tarfile.BLOCKSIZE), "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def _tar_entries(stream: Stream) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    file = _IndexReader(stream)
    archive = tarfile.TarFile(fileobj=cast(IO[bytes], file), encoding="utf-8", errors="replace")
    while entry := archive.next():
        file.allowed_bytes = inf
        yield archive, entry
        file.allowed_bytes = MAX_INDEX_BYTES
        # `tarfile` would otherwise keep every header in memory.
        archive.members, archive.pax_headers = [], {}  # type: ignore[attr-defined]
    # `tarfile` takes a damaged or missing header for the end, which is truly a block of zeros.
    if file.last_read != bytes(tarfile.BLOCKSIZE):
        raise EOFError


def _member_chunks(open_member: Callable[[], Any]) -> Iterator[bytes]:
    try:
        with open_member() as file:
            yield from iter(partial(file.read, source.CHUNK_BYTES), b"")
    except (*_TAR_DAMAGE, *_ZIP_DAMAGE) as error:
        raise EOFError from error


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}. Check the path.") from error
