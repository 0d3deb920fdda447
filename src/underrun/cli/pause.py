"""`underrun pause`."""

from pathlib import Path

import click

from underrun import client
from underrun.cli.common import socket_option
from underrun.records.messages import SetPaused


@click.command("pause")
@socket_option
def command(socket: Path | None) -> None:
    """Release every NVML handle, for a GPU reset or a MIG change."""
    client.ask(socket, SetPaused(True), object)
    click.echo("Paused: the daemon holds no GPU. `underrun resume` undoes this.")
