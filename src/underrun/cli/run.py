"""`underrun run`."""

import errno
import os
import secrets
import shlex
import signal
import sys
from pathlib import Path
from typing import NoReturn

import click

from underrun.cli.common import socket_option
from underrun.cli.env import variables
from underrun.errors import UnderrunError
from underrun.settings.paths import find_socket, may_be_listening
from underrun.text import printable

NO_DAEMON = (
    "underrun: No daemon answers at {path}, so the job is unwatched until one does. "
    "Start one with `underrun serve`, or use `underrun profile`, which needs none."
)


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
        if not may_be_listening(path := find_socket(socket)):
            click.echo(printable(NO_DAEMON.format(path=path)), err=True)
    except UnderrunError as error:  # The job comes first.
        click.echo(f"underrun: The job runs unwatched. {error}", err=True)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(job[0], job, environment)
    except OSError as error:
        refuse_to_run(job[0], error)


def refuse_to_run(program: str, error: OSError) -> NoReturn:
    """Exits as a shell would."""
    remedy = "Check its name and PATH"
    if error.errno == errno.ENOEXEC:
        remedy = "If it is a script, begin it with a line such as #!/bin/sh"
    if program.endswith(".py"):
        remedy = f"To run a script, put `python` before it: python {shlex.quote(program)}"
    click.echo(printable(f"underrun: Cannot run {program}: {error.strerror}. {remedy}."), err=True)
    sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
