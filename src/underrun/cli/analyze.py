"""`underrun analyze`: a verdict for any PyTorch trace."""

from collections.abc import Sequence
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from underrun.analysis import analyze, without_timelines
from underrun.cli.common import console, json_option, print_json
from underrun.errors import UnderrunError
from underrun.records.analysis import Analysis
from underrun.report.terminal import print_analysis
from underrun.text import printable

# Less than this, even compressed, is read before a bar could be seen.
_LONG_READ_BYTES = 4 * 2**20


@click.command("analyze")
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a report that opens offline to this file.",
)
@json_option
def command(paths: tuple[Path, ...], html: Path | None, as_json: bool) -> None:
    """Give a verdict for a PyTorch trace, with no daemon.

    PATHS are .json or .gz traces, or folders of them. Several are taken as the ranks of one job.
    """
    if html and html.resolve() in {path.resolve() for path in paths}:
        raise click.UsageError("--html names a trace to analyse. Choose another file.")
    analysis = analyze_with_progress(paths)
    if as_json:
        print_json(without_timelines(analysis))
    else:
        print_analysis(analysis, console())
    if html:
        _write_report(analysis, html, title=", ".join(path.resolve().name for path in paths[:3]))


def analyze_with_progress(paths: Sequence[Path]) -> Analysis:
    errors = Console(stderr=True)
    columns = ("Reading", BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("", visible=False)
        return analyze(
            paths,
            lambda done, total: bar.update(
                task, completed=done, total=total, visible=total > _LONG_READ_BYTES
            ),
        )


def _write_report(analysis: Analysis, path: Path, title: str) -> None:
    from underrun.report.html import render  # Jinja is slow to import, and most runs need none.

    try:
        path.write_text(render(analysis, title=printable(title)), encoding="utf-8")
    except OSError as error:
        message = f"{path} cannot be written: {error.strerror}. Choose another place for --html."
        raise UnderrunError(printable(message)) from error
    click.echo(printable(f"Wrote {path}"), err=True)
