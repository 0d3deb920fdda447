"""`underrun show`."""

from pathlib import Path

import click
from msgspec.structs import replace

from underrun.cli import common
from underrun.cli.stored_captures import StoredCaptures
from underrun.errors import UnderrunError
from underrun.records.analysis import without_timelines
from underrun.report.captures import print_capture
from underrun.report.digest import max_speedup


@click.command("show")
@click.argument("capture_id", metavar="ID")
@common.html_option
@common.socket_option
@common.json_option
@click.option("--analysis", "whole", is_flag=True, help="Print JSON with every finding and gain.")
def command(
    capture_id: str, html: Path | None, socket: Path | None, as_json: bool, whole: bool
) -> None:
    """Show a capture's verdict and evidence. The end of its ID is enough."""
    captures = StoredCaptures(socket)
    capture = captures.get(capture_id)
    analysis, problem = None, None
    if whole or (capture.state == "done" and (html or not as_json)):
        try:
            analysis = captures.analysis(capture)
        except UnderrunError as error:  # The capture's own record still has the verdict.
            problem = str(error)
    if whole:
        if analysis:
            verdict = replace(analysis.verdict, max_speedup=max_speedup(analysis, analysis.verdict))
            common.print_json(without_timelines(replace(analysis, verdict=verdict)))
    elif as_json:
        common.print_json(capture)
    else:
        print_capture(capture, common.console(), analysis)
    if html:
        common.write_report(html, analysis, f"Capture {capture.id}", capture, problem)
    if problem:
        raise UnderrunError(problem)
