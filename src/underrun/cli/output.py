"""Standard output that no terminal's encoding, and no reader that leaves, can make fail."""

import codecs
import io
import sys
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_ERRORS = "underrun-lookalikes"
# One character for one, so that columns stay aligned.
_LOOKALIKES = dict(zip("µ█▏…°\N{MULTIPLICATION SIGN}", "u#|~ x", strict=True))


def replace_what_cannot_be_encoded() -> None:
    codecs.register_error(_ERRORS, _lookalikes)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors=_ERRORS)


def outlive_the_reader() -> None:
    """For a command that has a file to write, even after `head` has left."""
    sys.stdout, sys.stderr = _patient(sys.stdout), _patient(sys.stderr)


def _lookalikes(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    characters = error.object[error.start : error.end]
    return "".join(_LOOKALIKES.get(character, "?") for character in characters), error.end


class _Pipe(io.FileIO):
    """Drops what is written once its reader has left."""

    def write(self, data: "ReadableBuffer") -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return memoryview(data).nbytes


def _patient(stream: TextIO) -> TextIO:
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)
