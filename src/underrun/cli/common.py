"""What several commands share."""

import gzip
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from underrun import client
from underrun.errors import UnderrunError
from underrun.records.analysis import Analysis
from underrun.records.captures import ANALYSIS_FILE, Capture
from underrun.records.messages import GetFile
from underrun.text import printable

if TYPE_CHECKING:
    from rich.console import Console

socket_option = click.option(
    "--socket",
    type=click.Path(path_type=Path, readable=False),
    help="The daemon's socket. Default: UNDERRUN_SOCKET, else the system's, else your own.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
html_option = click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a report that opens offline to this file.",
)


def console() -> "Console":
    from rich.console import Console  # `run` and `serve` do without.

    width = None if sys.stdout.isatty() else 200  # So that a pipe gets whole rows.
    return Console(markup=False, highlight=False, emoji=False, width=width)


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def fetch_analysis(socket: Path | None, capture_id: str) -> Analysis:
    stored = b"".join(client.stream(socket, GetFile(capture_id, ANALYSIS_FILE)))
    analysis: Analysis = msgspec.json.decode(gzip.decompress(stored), type=Analysis)
    return analysis


def write_report(
    path: Path, analysis: Analysis | None, title: str, capture: Capture | None = None
) -> None:
    from underrun.report.html import render  # Jinja is slow to import, and most runs need none.

    try:
        path.write_text(render(analysis, title=printable(title), capture=capture), encoding="utf-8")
    except OSError as error:
        message = f"{path} cannot be written: {error.strerror}. Choose another place for --html."
        raise UnderrunError(printable(message)) from error
    click.echo(printable(f"Wrote {path}"), err=True)
