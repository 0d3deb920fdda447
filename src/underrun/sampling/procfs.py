"""Reads the kernel's small text files, at a fraction of the cost of `open`."""

import os

_CHUNK_BYTES = 4096


def read(path: str) -> str:
    """Empty if the file is missing or forbidden, or its process is gone."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    try:
        content = b""
        while chunk := os.read(descriptor, _CHUNK_BYTES):
            content += chunk
        return os.fsdecode(content)
    except OSError:
        return ""
    finally:
        os.close(descriptor)


def read_number(path: str) -> int | None:
    text = read(path).strip()
    return int(text) if text.isdecimal() else None


def read_table(path: str) -> dict[str, int]:
    """Lines of a name and a number, such as `nr_throttled 3` or `MemFree: 12 kB`."""
    rows = (line.split() for line in read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdecimal()}
