"""Keeps printing from failing on a terminal that is not UTF-8, or on a closed pipe."""

import codecs
import io
import sys
from typing import Any, TextIO

_ERRORS = "underrun-lookalikes"
# One character for one, so that columns stay aligned.
_LOOKALIKES = dict(zip("µ█▏…°\N{MULTIPLICATION SIGN}", "u#|~ x", strict=True))


def replace_what_cannot_be_encoded() -> None:
    codecs.register_error(_ERRORS, _lookalikes)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors=_ERRORS)


def ignore_broken_pipes() -> None:
    """For a command that must still write its report after `head` has closed the pipe."""
    sys.stdout, sys.stderr = _unbreakable(sys.stdout), _unbreakable(sys.stderr)


def _lookalikes(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    characters = error.object[error.start : error.end]
    return "".join(_LOOKALIKES.get(character, "?") for character in characters), error.end


class _Pipe(io.FileIO):
    """Drops what is written once the other end is closed."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return memoryview(data).nbytes


def _unbreakable(stream: TextIO) -> TextIO:
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)
