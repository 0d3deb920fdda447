"""Stored captures, for the terminal."""

import time
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from underrun.records.analysis import Analysis
from underrun.records.captures import Capture, CapturedNode, CapturedProcess
from underrun.report.terminal import literal, print_analysis, print_unpadded, print_verdict
from underrun.text import counted, duration, printable

MOST_PROCESSES = 8
MOST_NODES = 8


def print_captures(captures: Sequence[Capture], console: Console) -> None:
    if not captures:
        console.print("No captures yet. `underrun status` says what each trigger is waiting for.")
        return
    columns = [Column(header, no_wrap=True) for header in ("Id", "Job", "Trigger", "Verdict")]
    table = Table(*columns, Column("Summary", overflow="fold"), box=None, pad_edge=False)
    for capture in captures:
        cells = (capture.id, capture.job.id, capture.trigger, *capture.outcome)
        table.add_row(*map(literal, cells))
    print_unpadded(table, console)


def print_capture(
    capture: Capture, console: Console, analysis: Analysis | None = None, hint: bool = False
) -> None:
    when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(capture.created_at))
    # A job's nodes stand for its processes, apart from those that fell short.
    processes = [process for process in capture.processes if process.note or not capture.nodes]
    lines = [
        f"Capture {capture.id} of job {capture.job.id}, {when}: {capture.state}",
        f"{capture.trigger}: {capture.reason}",
        *describe_nodes(capture),
        *map(_describe, processes[:MOST_PROCESSES]),
    ]
    if (hidden := len(processes) - MOST_PROCESSES) > 0:
        lines.append(f"and {counted(hidden, 'more process')}")
    for line in lines:
        console.print(literal(line, "dim"))
    console.print()
    if analysis:
        print_analysis(analysis, console)
    elif capture.verdict:
        print_verdict(capture.verdict, console)
    if hint and capture.verdict:
        console.print(Text(f"\nThe evidence: underrun show {capture.id} --html report.html", "dim"))


def describe_nodes(capture: Capture) -> list[str]:
    """A line for each: first the one with the verdict's rank, then those that gave nothing."""
    rank = capture.verdict.rank if capture.verdict else None
    nodes = sorted(capture.nodes, key=lambda node: (rank not in node.ranks, not node.note))
    lines = [printable(_describe_node(node)) for node in nodes[:MOST_NODES]]
    if (hidden := len(nodes) - MOST_NODES) > 0:
        lines.append(f"and {counted(hidden, 'more node')}: `underrun show {capture.id} --json`")
    return lines


def _describe_node(node: CapturedNode) -> str:
    numbers = ", ".join(map(str, node.ranks))
    ranks = f" (rank{'s' if node.ranks[1:] else ''} {numbers})" if numbers else ""
    facts = [node.capture_id and f"capture {node.capture_id}", node.note]
    return f"node {node.name or node.address}{ranks}: {', '.join(filter(None, facts))}"


def _describe(process: CapturedProcess) -> str:
    facts = [
        counted(process.steps, "step") if process.steps else "stacks" if process.files else None,
        f"paused it for {duration(process.pause_s)}" if process.pause_s else None,
        f"of which the GPU lost {duration(process.gpu_lost_s)}" if process.gpu_lost_s else None,
        process.note,
    ]
    rank = "" if process.rank is None else f" (rank {process.rank})"
    return f"process {process.pid}{rank}: {', '.join(filter(None, facts))}"
