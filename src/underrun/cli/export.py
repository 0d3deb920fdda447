"""`underrun export`."""

from pathlib import Path

import click

from underrun import client, stored
from underrun.cli.common import json_option, print_json, socket_option
from underrun.errors import UnderrunError
from underrun.records.captures import Capture
from underrun.records.messages import GetCapture, GetFile
from underrun.report.captures import describe_nodes
from underrun.text import printable

_FOR_OTHER_TOOLS = ("trace", "memory")


@click.command("export")
@click.argument("capture_id", metavar="ID")
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@socket_option
@json_option
def command(capture_id: str, directory: Path, socket: Path | None, as_json: bool) -> None:
    """Write a capture's traces to DIR, for Perfetto, HTA or TensorBoard."""
    capture = client.ask(socket, GetCapture(capture_id), Capture)
    if capture.nodes:
        lead = (
            f"Capture {capture.id} joins several nodes, and each keeps its own traces. "
            "On a node, export the capture that is named here:"
        )
        raise UnderrunError("\n  ".join((lead, *describe_nodes(capture))))
    files = [process.files for process in capture.processes]
    names = [some[kind] for some in files for kind in _FOR_OTHER_TOOLS if kind in some]
    if not names:
        why = "; ".join(dict.fromkeys(filter(None, (p.note for p in capture.processes))))
        raise UnderrunError(
            f"Capture {capture.id} holds no trace ({printable(why or capture.reason)}). "
            f"`underrun show {capture.id}` shows what it has."
        )
    paths, problems = [], []
    for name in names:
        # The id keeps two captures of one process from overwriting each other.
        path = directory / f"{capture.id}-{Path(name).name}"
        try:
            _download(socket, GetFile(capture.id, name), path)
            paths.append(str(path))
            if path.suffix == ".gz":  # One that fails is kept, as its beginning may be of use.
                stored.check(name, path)
        except client.DaemonUnreachable:
            raise
        except UnderrunError as error:
            problems.append(f"In capture {capture.id}, {str(error).rstrip('.')}. {stored.RESTORE}.")
        except OSError as error:
            message = f"{path} cannot be written: {error.strerror}. Choose another directory."
            raise UnderrunError(printable(message)) from error
    if as_json:
        print_json(paths)
    elif paths:
        click.echo("\n".join(map(printable, paths)))
    if problems:
        raise UnderrunError("\n".join(problems))


def _download(socket: Path | None, file: GetFile, path: Path) -> None:
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as output:
            output.writelines(client.stream(socket, file))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
