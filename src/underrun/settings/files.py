"""Small text files, as editors on any system save them."""

import json
import os
import re
import stat
from pathlib import Path

from underrun.errors import UsageError
from underrun.text import printable, size

MAX_TOKEN_FILE_BYTES = 4096
"""A token has to fit in an HTTP header."""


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
        with open(path, "rb", opener=_open_without_waiting) as file:
            data = file.read(max_bytes + 1) or b""
    except OSError as error:
        raise UsageError(
            f"Cannot read the {name}: {error.strerror}. "
            f"Name a file that exists and that uid {os.geteuid()} may read."
        ) from None
    if len(data) > max_bytes:
        raise UsageError(f"The {name} is over {size(max_bytes)}. Is it the right file?")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"Line {line} of the {name} is not text. Save it as UTF-8.") from None


def _open_without_waiting(path: str, flags: int) -> int:
    """Opening a named pipe that nobody writes to would otherwise never return."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, stat.S_ISFIFO(os.fstat(descriptor).st_mode))
    return descriptor
