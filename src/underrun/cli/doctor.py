"""`underrun doctor`."""

import logging
import sys
from pathlib import Path

import click
from rich.table import Table
from rich.text import Text

from underrun import client
from underrun.cli.common import console, json_option, print_json, socket_option
from underrun.doctor import Check
from underrun.doctor.node import check_node
from underrun.doctor.process import check_process
from underrun.errors import UnderrunError
from underrun.records.messages import GetStatus
from underrun.records.status import Status
from underrun.report.terminal import print_unpadded
from underrun.settings.paths import find_socket
from underrun.text import printable

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "bold red"}


@click.command("doctor")
@click.option("--pid", type=click.IntRange(1, 2**31 - 1), help="Say why it is not registered.")
@socket_option
@json_option
def command(pid: int | None, socket: Path | None, as_json: bool) -> None:
    """Check the driver, socket, permissions, torch and disk. Exits with 1 if a check fails."""
    logging.disable()  # The sampler would repeat what the checks say.
    path, status, checks = find_socket(socket), None, []
    try:
        status = client.ask(path, GetStatus(), Status)
    except UnderrunError as error:
        checks.append(Check("socket", "failed", str(error)))
    checks += check_node(path, status)
    if pid is not None:
        checks.append(check_process(pid, path, status))
    if as_json:
        print_json(checks)
    else:
        table = Table.grid(padding=(0, 2))
        for check in checks:
            words = Text(printable(f"{check.finding} {check.remedy or ''}".strip()))
            table.add_row(Text(check.state, _COLOURS[check.state]), check.name, words)
        print_unpadded(table, console())
    sys.exit(any(check.state == "failed" for check in checks))
