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
from underrun.monitor.outside import DEFAULT_S
from underrun.profile import job, run
from underrun.profile.evidence import Evidence
from underrun.records.captures import ANALYSIS_FILE, RECORD_FILE, Capture
from underrun.settings import values
from underrun.text import printable

REPORT_FILE = "report.html"
MOST_PRINTED = 4
"""Further trials get one line each."""
NOTHING_SEEN = (
    "No verdict, as no process took a training step or was seen at other work. underrun watches "
    "processes that import torch, in Python 3.9 or newer on this machine."
)


@click.command("profile", context_settings={"allow_interspersed_args": False})
@click.option(
    "--output",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="A new or empty folder for the evidence and the report. Default: underrun-DATE-TIME.",
)
@click.option(
    "--for",
    "limit",
    metavar="T",
    help="End the job after this long, such as 2m. With --pid, only the sampling ends "
    f"(default: {DEFAULT_S:g}s).",
)
@click.option(
    "--pid",
    type=click.IntRange(1, 2**31 - 1),
    help="Sample this running process with py-spy, instead of running a JOB.",
)
@click.argument("arguments", metavar="[JOB]...", nargs=-1, type=click.UNPROCESSED)
def command(
    output: Path | None, limit: str | None, pid: int | None, arguments: tuple[str, ...]
) -> None:
    """Run an unmodified JOB, and say why it is slow. Needs no daemon.

    The verdict goes to stderr when the job ends. Signals, stdout and the exit status are the job's.

    Example: underrun profile -- python train.py
    """
    if bool(arguments) == (pid is not None):
        raise click.UsageError("Give either a JOB, such as `python train.py`, or --pid.")
    limit_s = (
        None if limit is None else values.parse_argument("--for", limit, values.duration("1s"))
    )
    if pid is not None:
        sample(pid, limit_s, output)
        return
    folder = _checked(output)
    with _scratch() as name:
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


def sample(pid: int, for_s: float | None, output: Path | None) -> list[Capture]:
    folder = _checked(output)
    with _scratch() as name:
        found = asyncio.run(run.sample(pid, Path(name), for_s or DEFAULT_S, _say))
        try:
            return _conclude(found, Path(name, "result"), folder)
        except (UnderrunError, OSError) as error:
            raise UnderrunError(printable(f"No report: {error}")) from error


def _scratch() -> "tempfile.TemporaryDirectory[str]":
    """TMPDIR may be too long a path for a socket."""
    return tempfile.TemporaryDirectory(None, "underrun-", "/tmp", ignore_cleanup_errors=True)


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


def _conclude(found: list[Evidence], scratch: Path, folder: Path) -> list[Capture]:
    """The verdict is printed though the folder cannot be written, and the reverse."""
    from underrun.report.captures import print_capture  # The job need not wait for these imports.

    if not found:
        _say(NOTHING_SEEN)
        return []
    judged, failures, first = [], [], found[0]
    try:
        for evidence in found:
            try:
                judged.append(evidence._replace(capture=_judge(evidence, scratch)))
            except UnderrunError as error:  # It must not cost the others their verdicts.
                failures.append((evidence, error))
        if not judged:
            raise failures[0][1]
        first = _foremost(judged)
        others = [evidence for evidence in judged if evidence is not first]
        trials = [evidence for evidence in others if evidence.span_s is not None]
        for evidence in (first, *trials)[:MOST_PRINTED]:
            click.echo(err=True)
            print_capture(evidence.capture, common.console(stderr=True))
        click.echo(err=True)
    finally:
        if _holds_files(folder):  # The job, or another run, has put them there meanwhile.
            folder /= first.capture.id
        for evidence in found:
            name = evidence.capture.id
            if (scratch / name).exists():
                place = folder if name == first.capture.id else folder / name
                shutil.copytree(scratch / name, place, dirs_exist_ok=True)
    for evidence, why in failures:
        _say(f"No verdict for process {evidence.capture.pids[0]}: {why}")
    for other in (evidence.capture for evidence in others):
        what = f"Process {other.pids[0]}" if other.trigger == "manual" else other.trigger
        _say(f"Also {folder / other.id / REPORT_FILE}. {what}: {other.outcome[1]}.")
    _say(f"The report is {folder / REPORT_FILE}")
    return [evidence.capture for evidence in (first, *others)]


def _foremost(judged: list[Evidence]) -> Evidence:
    """Of trials that ran about as long, the one that has most to gain."""
    if (span_s := judged[0].span_s) is None:
        return judged[0]
    alike = (one for one in judged if one.span_s is not None and one.span_s >= span_s / 2)
    return max(alike, key=lambda one: one.capture.verdict.concern if one.capture.verdict else ())


def _judge(evidence: Evidence, scratch: Path) -> Capture:
    """Makes the capture's folder in `scratch`. The evidence is kept though the analysis fails."""
    from underrun.analysis.capture import analyze_capture
    from underrun.report.html import render

    folder = scratch / evidence.capture.id
    folder.mkdir(parents=True)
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
