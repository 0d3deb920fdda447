"""`underrun status`."""

import contextlib
import time
from pathlib import Path

import click
from rich.live import Live

from underrun import client
from underrun.cli.common import console, json_option, print_json, socket_option
from underrun.records.messages import GetStatus
from underrun.records.status import Status
from underrun.report.status import status_view
from underrun.report.terminal import print_unpadded


@click.command("status")
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@socket_option
@json_option
def command(watch: bool, socket: Path | None, as_json: bool) -> None:
    """Show GPUs, jobs, processes, and each trigger's state with its reason."""
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        screen, live = console(), None
        if watch and not as_json and screen.is_terminal:
            live = stack.enter_context(Live(console=screen, auto_refresh=False))
        while True:
            status = client.ask(socket, GetStatus(), Status)
            if as_json:
                print_json(status)
            elif live:
                live.update(status_view(status), refresh=True)
            else:
                print_unpadded(status_view(status), screen)
            if not watch:
                return
            time.sleep(1)
