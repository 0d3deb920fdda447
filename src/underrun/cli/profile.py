"""`underrun profile`."""

import asyncio
import contextlib
import shutil
import tempfile
import time
from pathlib import Path

import click
import msgspec
from msgspec.structs import replace

from underrun import stored
from underrun.cli import common
from underrun.cli.run import refuse_to_run
from underrun.errors import UnderrunError, UsageError
from underrun.profile import job, run
from underrun.profile.evidence import Evidence
from underrun.records.captures import ANALYSIS_FILE, RECORD_FILE, Capture
from underrun.settings import values
from underrun.text import printable

REPORT_FILE = "report.html"
NO_STEPS = (
    "No verdict, as no process took a training step. underrun counts the steps of a torch "
    "optimizer, in Python 3.9 or newer on this machine. In a loop that has no optimizer, call "
    "`underrun.step()`."
)


@click.command("profile", context_settings={"allow_interspersed_args": False})
@click.option(
    "--output",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="A new or empty folder for the evidence and the report. Default: underrun-DATE-TIME.",
)
@click.option("--for", "limit", metavar="T", help="End the job after this long, such as 2m.")
@click.argument("arguments", metavar="JOB...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(output: Path | None, limit: str | None, arguments: tuple[str, ...]) -> None:
    """Run an unmodified JOB, and say why it is slow. Needs no daemon.

    The verdict goes to stderr when the job ends. Signals, stdout and the exit status are the job's.

    Example: underrun profile -- python train.py
    """
    limit_s = (
        None if limit is None else values.parse_argument("--for", limit, values.duration("1s"))
    )
    folder = _claim(output)
    # TMPDIR may be too long a path for a socket.
    with tempfile.TemporaryDirectory(None, "underrun-", "/tmp", ignore_cleanup_errors=True) as name:
        try:
            status, gather = asyncio.run(run.watch(arguments, Path(name), limit_s, _say))
        except OSError as error:
            _remove_if_empty(folder)
            refuse_to_run(arguments[0], error)
        try:
            _conclude(gather(), folder)
        except (UnderrunError, OSError) as error:  # The exit status stays the job's.
            _say(f"No verdict: {error}")
    _remove_if_empty(folder)
    job.exit_as(status)


def _claim(chosen: Path | None) -> Path:
    """Made before the job starts, so that a wrong name does not cost a run."""
    folder = chosen or Path(time.strftime("underrun-%Y%m%d-%H%M%S"))
    try:
        if chosen is None and folder.exists():
            return Path(tempfile.mkdtemp(prefix=f"{folder}-", dir="."))
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if any(folder.iterdir()):
            raise UsageError(printable(f"{folder} is not empty. Name a new folder with --output."))
    except OSError as error:
        problem = f"Cannot write to {folder}: {error.strerror}. Name another folder with --output."
        raise UsageError(printable(problem)) from None
    return folder


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _conclude(found: list[Evidence], folder: Path) -> None:
    from underrun.report.captures import print_capture  # The job need not wait for these imports.

    if not found:
        _say(NO_STEPS)
        return
    capture = _judge(found[0], folder)
    click.echo(err=True)
    print_capture(capture, common.console(stderr=True))
    click.echo(err=True)
    for other in found[1:]:
        capture = _judge(other, place := folder / other.capture.id)
        what = f"Process {capture.pids[0]}" if capture.trigger == "manual" else capture.trigger
        _say(f"Also {place / REPORT_FILE}. {what}: {capture.outcome[1]}.")
    _say(f"The report is {folder / REPORT_FILE}")


def _judge(evidence: Evidence, folder: Path) -> Capture:
    """Makes `folder` a capture's. The evidence is kept though the analysis fails."""
    from underrun.analysis.capture import analyze_capture
    from underrun.report.html import render

    folder.mkdir(exist_ok=True)
    for name, content in evidence.files.items():
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            shutil.copyfile(content, folder / name)
    (folder / RECORD_FILE).write_bytes(msgspec.json.encode(evidence.capture))
    analysis = analyze_capture(evidence.capture, folder)
    capture = replace(evidence.capture, state="done", verdict=analysis.verdict)
    (folder / ANALYSIS_FILE).write_bytes(stored.encode(analysis))
    (folder / RECORD_FILE).write_bytes(msgspec.json.encode(capture))
    page = render(analysis, title=f"Capture {capture.id}", capture=capture)
    (folder / REPORT_FILE).write_text(page, encoding="utf-8")
    return capture


def _say(sentence: str) -> None:
    with contextlib.suppress(OSError):  # A closed stderr must not end the watching.
        click.echo(printable(f"underrun: {sentence}"), err=True)
