"""`underrun profile`."""

import asyncio
import contextlib
import os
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
    folder = _checked(output)
    # TMPDIR may be too long a path for a socket.
    with tempfile.TemporaryDirectory(None, "underrun-", "/tmp", ignore_cleanup_errors=True) as name:
        try:
            status, gather = asyncio.run(run.watch(arguments, Path(name), limit_s, _say))
        except OSError as error:
            refuse_to_run(arguments[0], error)
        try:
            _conclude(gather(), Path(name, "result"), folder)
        except (UnderrunError, OSError) as error:  # The exit status stays the job's.
            _say(f"No report: {error}")
        except SystemExit:  # rich exits when its pipe has closed.
            pass
    job.exit_as(status)


def _checked(chosen: Path | None) -> Path:
    """A wrong name must not cost a run. The folder is made only afterwards, unseen by the job."""
    folder = chosen or Path(time.strftime("underrun-%Y%m%d-%H%M%S"))
    try:
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        tempfile.TemporaryFile(dir=nearest).close()
        if chosen and _holds_files(folder):
            raise UsageError(printable(f"{folder} is not empty. Name a new folder with --output."))
    except OSError as error:
        problem = f"Cannot write to {folder}: {error.strerror}. Name another folder with --output."
        raise UsageError(printable(problem)) from None
    return folder


def _holds_files(folder: Path) -> bool:
    return folder.exists() and any(folder.iterdir())


def _conclude(found: list[Evidence], scratch: Path, folder: Path) -> None:
    """The verdict is printed though the folder cannot be written, and the reverse."""
    from underrun.report.captures import print_capture  # The job need not wait for these imports.

    if not found:
        _say(NO_STEPS)
        return
    if _holds_files(folder):  # The job, or another run, has put them there meanwhile.
        folder /= found[0].capture.id
    try:
        capture = _judge(found[0], scratch)
        others = [_judge(other, scratch / other.capture.id) for other in found[1:]]
        click.echo(err=True)
        print_capture(capture, common.console(stderr=True))
        click.echo(err=True)
    finally:
        shutil.copytree(scratch, folder, dirs_exist_ok=True)
    for other in others:
        what = f"Process {other.pids[0]}" if other.trigger == "manual" else other.trigger
        _say(f"Also {folder / other.id / REPORT_FILE}. {what}: {other.outcome[1]}.")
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
