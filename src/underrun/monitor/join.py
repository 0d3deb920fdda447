"""Joins the nodes' summaries into one capture of the job. Only `child` imports this."""

import gzip
import zlib
from pathlib import Path

import msgspec
from msgspec.structs import replace

from underrun.analysis import combine
from underrun.errors import UnderrunError
from underrun.records.analysis import JobAnalysis
from underrun.records.captures import ANALYSIS_FILE, Capture, CapturedNode
from underrun.records.cluster import JOINING_FILE, JoinRequest, NodeSummary, describe, reason_for
from underrun.records.jobs import whole_job
from underrun.store import disk

MAX_PROCESSES = 256
"""In the job's record, which the daemon decodes for each listing. The analysis has every rank."""


def join_in(directory: Path, capture: Capture) -> Capture:
    """Replaces the `JoinRequest` in the capture's directory with the job's analysis."""
    received = directory / JOINING_FILE
    try:
        joining = msgspec.msgpack.decode(received.read_bytes(), type=JoinRequest)
    finally:
        received.unlink()
    capture, analysis = join(capture, joining)
    disk.write_file(directory / ANALYSIS_FILE, gzip.compress(msgspec.json.encode(analysis), 3))
    return capture


def join(capture: Capture, joining: JoinRequest) -> tuple[Capture, JobAnalysis]:
    nodes, summaries = _decode_summaries(joining)
    if not summaries:
        raise UnderrunError(f"no node gave a summary: {describe(nodes)}")
    analyses = [summary.analysis for summary in summaries]
    ranks = [r for one in analyses for r in (one.ranks if isinstance(one, JobAnalysis) else [one])]
    analysis = combine(ranks, nodes)
    parts = [summary.capture for summary in summaries]
    processes = [replace(process, files={}) for part in parts for process in part.processes]
    if len(processes) > MAX_PROCESSES:
        processes = sorted(processes, key=lambda process: not process.note)[:MAX_PROCESSES]
    capture = replace(
        capture,
        state="done",
        reason=reason_for(joining.alarm),
        job=whole_job([capture.job, *(part.job for part in parts)]),
        pids=tuple(pid for part in parts for pid in part.pids),
        verdict=analysis.verdict,
        processes=tuple(processes),
        nodes=tuple(nodes),
    )
    return capture, analysis


def _decode_summaries(joining: JoinRequest) -> tuple[list[CapturedNode], list[NodeSummary]]:
    nodes, summaries = [], []
    for node in joining.nodes:
        if data := joining.summaries.get(node.address):
            try:
                summaries.append(msgspec.json.decode(gzip.decompress(data), type=NodeSummary))
            except (OSError, EOFError, ValueError, zlib.error) as error:
                node = replace(node, note=f"its summary cannot be read ({error}). Is it newer?")
        nodes.append(node)
    return nodes, summaries
