"""Small text files, as editors on any system save them."""

import codecs
import os
import re
import stat
from pathlib import Path

from underrun.errors import UsageError
from underrun.text import printable, size

MAX_TOKEN_FILE_BYTES = 4096
"""A token has to fit in an HTTP header."""
_MARKED_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),  # First: it begins like UTF-16's.
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_token(path: Path) -> str:
    """The bearer token in a file. Raises `UsageError`, which never quotes the file's content."""
    token = read_text(path, "token file", MAX_TOKEN_FILE_BYTES).strip()
    if not re.fullmatch("[!-~]+", token):
        fault = "holds spaces, several lines or more than ASCII" if token else "is empty"
        raise UsageError(
            f"The token file {printable(str(path))} {fault}. "
            "It should hold the token alone, such as the output of `openssl rand -hex 32`."
        )
    return token


def read_text(path: Path, what: str, max_bytes: int) -> str:
    name = f"{what} {printable(str(path))}"
    try:
        data = _read_bytes(path, max_bytes + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the {name}: {error.strerror}. "
            f"Name a file that exists and that uid {os.geteuid()} may read."
        ) from None
    if len(data) > max_bytes:
        raise UsageError(f"The {name} is over {size(max_bytes)}. Is it the right file?")
    try:
        return data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"Line {line} of the {name} is not valid {error.encoding.upper()}. Save it as UTF-8."
        ) from None


def _read_bytes(path: Path, count: int) -> bytes:
    # Opening a named pipe that nobody writes to would otherwise never return.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
            os.set_blocking(file.fileno(), True)
        return file.read(count) or b""


def _encoding(data: bytes) -> str:
    for marks, encoding in _MARKED_ENCODINGS:
        if data.startswith(marks):
            return encoding
    if b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8-sig"
