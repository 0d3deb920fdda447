"""What several commands share."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from underrun.cli import output
from underrun.errors import UnderrunError
from underrun.records.analysis import Analysis
from underrun.records.captures import Capture
from underrun.text import printable

if TYPE_CHECKING:
    from rich.console import Console

socket_option = click.option(
    "--socket",
    type=click.Path(path_type=Path, readable=False),
    help="The daemon's socket. Default: UNDERRUN_SOCKET, else the system's, else your own.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _with_a_report(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    if path:
        output.ignore_broken_pipes()
    return path


html_option = click.option(
    "--html",
    callback=_with_a_report,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a report that opens offline to this file.",
)


def console(stderr: bool = False) -> "Console":
    from rich.console import Console  # `run` and `serve` do without.

    width = (
        None if (sys.stderr if stderr else sys.stdout).isatty() else 200
    )  # So that a pipe gets whole rows.
    return Console(markup=False, highlight=False, emoji=False, width=width, stderr=stderr)


def print_json(value: object) -> None:
    """Always UTF-8. A path's byte that is not UTF-8 is escaped, so that Python gets it back."""
    text = json.dumps(msgspec.to_builtins(value), indent=2, ensure_ascii=False)
    click.echo(text.encode(errors="backslashreplace"))


def write_report(
    path: Path,
    analysis: Analysis | None,
    title: str,
    capture: Capture | None = None,
    problem: str | None = None,
) -> None:
    from underrun.report.html import render  # Jinja is slow to import, and most runs need none.

    page = render(analysis, title=printable(title), capture=capture, problem=problem)
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        message = f"{path} cannot be written: {error.strerror}. Choose another place for --html."
        raise UnderrunError(printable(message)) from error
    click.echo(printable(f"Wrote {path}"), err=True)
