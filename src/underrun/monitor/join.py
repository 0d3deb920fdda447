"""Joins the nodes' summaries into one capture of the job. Only `child` imports this."""

import gzip
import zlib

import msgspec
from msgspec.structs import replace

from underrun.analysis import combine
from underrun.errors import UnderrunError
from underrun.records.analysis import JobAnalysis
from underrun.records.captures import Capture, CapturedNode
from underrun.records.cluster import JoinRequest, NodeSummary, describe, reason_for
from underrun.records.jobs import whole_job

MAX_PROCESSES = 256
"""In the job's record, which the daemon decodes for each listing. The analysis has every rank."""


def join_summaries(capture: Capture, request: JoinRequest) -> tuple[Capture, JobAnalysis]:
    nodes, summaries = _decode_summaries(request)
    if not summaries:
        raise UnderrunError(f"no node gave a summary: {describe(nodes)}")
    analysis = combine([rank for summary in summaries for rank in summary.analysis.ranks], nodes)
    parts = [summary.capture for summary in summaries]
    processes = [replace(process, files={}) for part in parts for process in part.processes]
    if len(processes) > MAX_PROCESSES:
        processes = sorted(processes, key=lambda process: not process.note)[:MAX_PROCESSES]
    capture = replace(
        capture,
        state="done",
        reason=reason_for(request.alarm),
        job=whole_job([capture.job, *(part.job for part in parts)]),
        pids=tuple(pid for part in parts for pid in part.pids),
        verdict=analysis.verdict,
        processes=tuple(processes),
        nodes=tuple(nodes),
    )
    return capture, analysis


def _decode_summaries(request: JoinRequest) -> tuple[list[CapturedNode], list[NodeSummary]]:
    nodes, summaries = [], []
    for node in request.nodes:
        if data := request.summaries.get(node.address):
            try:
                summaries.append(msgspec.json.decode(gzip.decompress(data), type=NodeSummary))
            except (OSError, EOFError, ValueError, zlib.error) as error:
                node = replace(node, note=f"its summary cannot be read ({error}). Is it newer?")
        nodes.append(node)
    return nodes, summaries
