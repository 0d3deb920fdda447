"""`underrun capture`."""

from pathlib import Path

import click

from underrun import client
from underrun.cli.common import console, json_option, print_json, socket_option
from underrun.errors import UnderrunError
from underrun.protocol import MAX_CAPTURE_S, MAX_CAPTURE_STEPS
from underrun.records.captures import Capture
from underrun.records.messages import CaptureOptions, TakeCapture, Target
from underrun.report.captures import print_capture
from underrun.settings import parse_duration
from underrun.text import printable


@click.command("capture")
@click.option("--pid", type=click.IntRange(1, 2**31), help="One process.")
@click.option("--job", help="Every local rank of a job, by the id that `status` shows.")
@click.option("--gpu", help="The jobs on a GPU, by its index or UUID.")
@click.option("--all", "everything", is_flag=True, help="Every job that you may see.")
@click.option("--steps", type=click.IntRange(1, MAX_CAPTURE_STEPS), help="Record this many steps.")
@click.option("--duration", help="Record whole steps for this long, such as 2s.")
@click.option("--stacks", is_flag=True, help="Record Python stacks too.")
@click.option("--shapes", is_flag=True, help="Record the shapes of inputs too.")
@click.option("--memory", is_flag=True, help="Record allocations, and a CUDA memory snapshot.")
@click.option("--flops", is_flag=True, help="Count floating-point operations.")
@socket_option
@json_option
def command(
    pid: int | None,
    job: str | None,
    gpu: str | None,
    everything: bool,
    steps: int | None,
    duration: str | None,
    stacks: bool,
    shapes: bool,
    memory: bool,
    flops: bool,
    socket: Path | None,
    as_json: bool,
) -> None:
    """Capture a running job now, and wait for the verdict.

    JSON is one capture, or an array if several jobs match.
    """
    if [pid is not None, job is not None, gpu is not None, everything].count(True) != 1:
        raise click.UsageError("Choose one of --pid, --job, --gpu and --all.")
    options = CaptureOptions(steps, _seconds(duration), stacks, shapes, memory, flops)
    captures = client.ask(socket, TakeCapture(Target(pid, job, gpu), options), list[Capture])
    if as_json:
        print_json(captures[0] if len(captures) == 1 else captures)
    else:
        for capture in captures:
            print_capture(capture, console(), hint=True)
    for capture in captures:
        if capture.state != "done":
            raise UnderrunError(f"Capture {capture.id} failed. {printable(capture.reason)}")


def _seconds(duration: str | None) -> float | None:
    if duration is None:
        return None
    seconds = parse_duration(duration)
    if not 0 < seconds <= MAX_CAPTURE_S:
        raise click.UsageError(f"--duration must be above 0 and at most {MAX_CAPTURE_S:.0f}s.")
    return seconds
