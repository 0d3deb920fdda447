"""The child that draws a report, from the capture's record on stdin and its analysis, if any."""

import sys
from pathlib import Path

import msgspec

from underrun import stored
from underrun.daemon.examine import confine
from underrun.errors import UnderrunError
from underrun.records.analysis import Analysis
from underrun.records.captures import Capture
from underrun.report.html import render


def main(path: Path | None) -> None:
    confine()
    capture = msgspec.json.decode(sys.stdin.buffer.read(), type=Capture)
    analysis: Analysis | None = None
    problem = None
    try:
        if path:
            analysis = stored.decode(path.name, path, Analysis)
    except UnderrunError as error:
        problem = stored.analysis_lost(capture, error)
    page = render(analysis, title=f"Capture {capture.id}", capture=capture, problem=problem)
    sys.stdout.buffer.write(page.encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
