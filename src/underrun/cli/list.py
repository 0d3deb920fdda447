"""`underrun list`."""

from pathlib import Path

import click

from underrun.cli.common import console, json_option, print_json, socket_option
from underrun.cli.stored_captures import StoredCaptures
from underrun.report.captures import print_captures


@click.command("list")
@socket_option
@json_option
def command(socket: Path | None, as_json: bool) -> None:
    """List stored captures, newest first."""
    captures = StoredCaptures(socket).all()
    if as_json:
        print_json(captures)
    else:
        print_captures(captures, console())
