"""`underrun env`."""

import os
import shlex
from pathlib import Path

import click

from underrun import bootstrap
from underrun.cli.common import json_option, print_json, socket_option
from underrun.settings.paths import find_socket


@click.command("env")
@socket_option
@json_option
def command(socket: Path | None, as_json: bool) -> None:
    """Print the variables that enrol a job, for a shell, a prolog or a pod.

    In a shell: eval "$(underrun env)"
    """
    if as_json:
        print_json(variables(socket))
    else:
        for name, value in variables(socket).items():
            click.echo(os.fsencode(f"export {name}={shlex.quote(value)}"))


def variables(socket: Path | None) -> dict[str, str]:
    chosen = socket is not None or bool(os.environ.get("UNDERRUN_SOCKET"))
    return bootstrap.variables(find_socket(socket), chosen)
