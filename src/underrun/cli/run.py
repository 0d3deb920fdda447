"""`underrun run`."""

import os
import secrets
import signal
import sys
from pathlib import Path

import click

from underrun.cli.common import socket_option
from underrun.cli.env import variables
from underrun.errors import UnderrunError
from underrun.text import printable


@click.command("run", context_settings={"allow_interspersed_args": False})
@socket_option
@click.argument("job", nargs=-1, required=True, type=click.UNPROCESSED)
def command(socket: Path | None, job: tuple[str, ...]) -> None:
    """Run an unmodified JOB with the agent in every Python process under it.

    The job replaces this process, so its signals and exit status are its own.

    Example: underrun run -- torchrun --nproc-per-node 8 train.py
    """
    environment = dict(os.environ, UNDERRUN_RUN_ID=secrets.token_hex(8))
    try:
        environment.update(variables(socket))
    except UnderrunError as error:  # The job comes first.
        click.echo(f"underrun: The job runs unwatched. {error}", err=True)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(job[0], job, environment)
    except OSError as error:
        problem = f"Cannot run {printable(job[0])}: {error.strerror}. Check its name and PATH."
        click.echo(f"underrun: {problem}", err=True)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # As a shell would.
