"""`underrun resume`."""

from pathlib import Path

import click

from underrun import client
from underrun.cli.common import socket_option
from underrun.records.messages import SetPaused


@click.command("resume")
@socket_option
def command(socket: Path | None) -> None:
    """Find the GPUs again after `pause`."""
    client.ask(socket, SetPaused(False), object)
    click.echo("Resumed.")
