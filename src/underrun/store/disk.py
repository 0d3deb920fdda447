"""Files that are either whole and on the disk, or absent."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from underrun.errors import UnderrunError

PARTIAL_SUFFIX = ".partial"
_FULL = "Free some space or lower retention.max_size; captures then resume by themselves."
_REMEDIES = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EROFS: "Mount it writable, or set data_dir to another directory.",
}


@contextlib.contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turns an `OSError` into an error with the cause and the remedy."""
    try:
        yield
    except OSError as error:
        otherwise = f"Check that uid {os.geteuid()} can write there, or set data_dir elsewhere."
        remedy = _REMEDIES.get(error.errno or 0, otherwise)
        raise UnderrunError(f"Cannot {action} {path}: {error.strerror}. {remedy}") from error


class Writer:
    """A file that takes its name on `commit`. Any failure discards it."""

    def __init__(self, path: Path, on_commit: Callable[[], None] = lambda: None) -> None:
        self._path, self._on_commit = path, on_commit
        with explained("write", path):
            descriptor, self._partial = tempfile.mkstemp(PARTIAL_SUFFIX, ".", path.parent)
        self._file = os.fdopen(descriptor, "wb")

    def write(self, data: bytes) -> None:
        with self._discarding_on_failure():
            self._file.write(data)

    def commit(self, last_data: bytes = b"") -> None:
        with self._discarding_on_failure():
            self._file.write(last_data)
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            os.replace(self._partial, self._path)
            _sync_directory(self._path.parent)
        self._on_commit()

    def abort(self) -> None:
        """Harmless after a commit, a failure or another abort."""
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._partial)

    @contextlib.contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        if self._file.closed:
            raise UnderrunError(f"Cannot write {self._path}: it was already closed. Capture again.")
        with explained("write", self._path):
            try:
                yield
            except OSError:
                self.abort()
                raise


def write_file(path: Path, data: bytes) -> None:
    Writer(path).commit(data)


def make_directory(path: Path) -> None:
    """Private to this user. One that exists is left as it is."""
    with explained("create", path):
        if not path.is_dir():
            path.mkdir(mode=0o700, parents=True)
            _sync_directory(path.parent)


def remove_partial_files(directory: Path) -> None:
    with contextlib.suppress(OSError):
        for path in directory.glob(f".*{PARTIAL_SUFFIX}"):
            path.unlink()


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a directory.
            raise
    finally:
        os.close(descriptor)
