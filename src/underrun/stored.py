"""Packs and reads the gzipped JSON files of a capture, and says what to do about a damaged one."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from underrun.errors import UnderrunError
from underrun.records.captures import Capture
from underrun.text import printable, size, without_lone_surrogates

RESTORE = "Restore it from a backup of data_dir, or capture again"
_MAX_CAUSE_CHARACTERS = 200


def encode(value: object) -> bytes:
    return gzip.compress(msgspec.json.encode(value), compresslevel=3)


def decode(name: str, file: Path | IO[bytes], kind: Any, max_bytes: int | None = None) -> Any:
    """Raises `UnderrunError` with a clause that has the name and the cause."""
    with explained(name), gzip.open(file) as content:
        data = content.read(-1 if max_bytes is None else max_bytes + 1)
        if not data:
            raise EOFError
        if max_bytes is not None and len(data) > max_bytes:
            raise _unreadable(name, f"it is over the limit of {size(max_bytes)} uncompressed")
        return msgspec.json.decode(without_lone_surrogates(data), type=kind)


def check(name: str, path: Path) -> None:
    """Raises as `decode` does unless the file is whole by its checksum. It takes little memory."""
    with explained(name), gzip.open(path) as content:
        if not content.seek(0, io.SEEK_END):  # Which reads all of it.
            raise EOFError


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns whatever reading a stored file raises into `UnderrunError`."""
    try:
        yield
    except EOFError as error:
        raise _unreadable(name, "it is cut short") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise _unreadable(name, "it is damaged") from error
    except OSError as error:
        raise _unreadable(name, error.strerror or str(error)) from error
    except (ValueError, RecursionError) as error:
        cause = str(error)[:_MAX_CAUSE_CHARACTERS]
        raise _unreadable(name, f"it is not what underrun stores there ({cause})") from error


def analysis_lost(capture: Capture, error: UnderrunError) -> str:
    """The cause and the remedy, for a capture whose analysis cannot be read."""
    sentences = f"In capture {capture.id}, {str(error).rstrip('.')}. {RESTORE}."
    if any("trace" in process.files for process in capture.processes):
        export = f"underrun export {capture.id} DIR"
        sentences += f" To analyse its traces again, run `{export}`, then `underrun analyze DIR`."
    return sentences


def _unreadable(name: str, cause: str) -> UnderrunError:
    return UnderrunError(printable(f"{name} cannot be read: {cause}"))
