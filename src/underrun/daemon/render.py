"""The child that draws a report, from the capture's record on stdin and its analysis, if any."""

import gzip
import sys
from pathlib import Path

import msgspec

from underrun.daemon.examine import confine
from underrun.records.analysis import Analysis
from underrun.records.captures import Capture
from underrun.report.html import render


def main(path: Path | None) -> None:
    confine()
    capture = msgspec.json.decode(sys.stdin.buffer.read(), type=Capture)
    analysis: Analysis | None = None
    if path:
        analysis = msgspec.json.decode(gzip.decompress(path.read_bytes()), type=Analysis)
    page = render(analysis, title=f"Capture {capture.id}", capture=capture)
    sys.stdout.buffer.write(page.encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
