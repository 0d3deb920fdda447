"""The child that analyses one capture.

It reads the capture's record on stdin, and writes the verdict on a line, then the gzipped analysis.
"""

import gzip
import os
import resource
import sys
from pathlib import Path

import msgspec

from underrun.errors import UnderrunError
from underrun.records.captures import Capture

MEMORY_LIMIT_BYTES = 2 * 2**30
CPU_LIMIT_S = 120
"""Ends a child that outlives a killed daemon, too."""
NICENESS = 10


def confine() -> None:
    """Keeps this process from taking what the node's jobs need."""
    os.nice(NICENESS)
    for limit, value in (
        (resource.RLIMIT_AS, MEMORY_LIMIT_BYTES),
        (resource.RLIMIT_CPU, CPU_LIMIT_S),
    ):
        _, hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (value if hard < 0 else min(value, hard), hard))


def main(directory: Path) -> None:
    confine()
    capture = msgspec.json.decode(sys.stdin.buffer.read(), type=Capture)
    from underrun.analysis.capture import analyze_capture

    try:
        analysis = analyze_capture(capture, directory)
    except UnderrunError as error:
        sys.exit(str(error))
    except MemoryError:
        sys.exit(f"it needs over {MEMORY_LIMIT_BYTES >> 30} GiB of memory")
    sys.stdout.buffer.write(msgspec.json.encode(analysis.verdict) + b"\n")
    sys.stdout.buffer.write(gzip.compress(msgspec.json.encode(analysis), compresslevel=3))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
