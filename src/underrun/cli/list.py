"""`underrun list`."""

from pathlib import Path

import click

from underrun import client
from underrun.cli.common import console, json_option, print_json, socket_option
from underrun.records.captures import Capture
from underrun.records.messages import ListCaptures
from underrun.report.captures import print_captures


@click.command("list")
@socket_option
@json_option
def command(socket: Path | None, as_json: bool) -> None:
    """List stored captures, newest first."""
    captures = client.ask(socket, ListCaptures(), list[Capture])
    if as_json:
        print_json(captures)
    else:
        print_captures(captures, console())
