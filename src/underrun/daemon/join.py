"""The child that joins the nodes' summaries into one capture of the job.

It reads the new capture's record on stdin and the `Joining` from its directory, stores the
analysis there, and writes the finished record.
"""

import gzip
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from underrun.daemon.examine import confine
from underrun.errors import UnderrunError
from underrun.records.analysis import JobAnalysis, TraceAnalysis
from underrun.records.captures import ANALYSIS_FILE, Capture, CapturedNode, Verdict
from underrun.records.cluster import JOINING_FILE, Joining, Summary, describe, reason_for
from underrun.store import disk
from underrun.text import counted

MAX_PROCESSES = 256
"""In the job's record, which the daemon decodes for each listing. The analysis has every rank."""


def join(capture: Capture, joining: Joining) -> tuple[Capture, JobAnalysis]:
    from underrun.analysis import combine  # After the limits are set.

    nodes, summaries = _open(joining)
    if not summaries:
        raise UnderrunError(f"no node gave a summary: {describe(nodes)}")
    analysis = combine([rank for summary in summaries for rank in _ranks(summary)])
    verdict = _place(_blame_the_absent(analysis, nodes), nodes)
    parts = [summary.capture for summary in summaries]
    processes = [replace(process, files={}) for part in parts for process in part.processes]
    if len(processes) > MAX_PROCESSES:
        processes = sorted(processes, key=lambda process: not process.note)[:MAX_PROCESSES]
    job = capture.job
    if any(part.job.owner != job.owner for part in parts):  # As in `registry.job_of`.
        job = replace(job, owner=f"job:{job.id}", pod=None)
    capture = replace(
        capture,
        state="done",
        reason=reason_for(joining.alarm),
        job=job,
        pids=tuple(pid for part in parts for pid in part.pids),
        verdict=verdict,
        processes=tuple(processes),
        nodes=tuple(nodes),
    )
    return capture, replace(analysis, verdict=verdict)


def _open(joining: Joining) -> tuple[list[CapturedNode], list[Summary]]:
    nodes, summaries = [], []
    for node in joining.nodes:
        if data := joining.summaries.get(node.address):
            try:
                summaries.append(msgspec.json.decode(gzip.decompress(data), type=Summary))
            except (OSError, EOFError, ValueError, zlib.error) as error:
                node = replace(node, note=f"its summary cannot be read ({error}). Is it newer?")
        nodes.append(node)
    return nodes, summaries


def _ranks(summary: Summary) -> Sequence[TraceAnalysis]:
    analysis = summary.analysis
    return [analysis] if isinstance(analysis, TraceAnalysis) else analysis.ranks


def _blame_the_absent(analysis: JobAnalysis, nodes: list[CapturedNode]) -> Verdict:
    """A stopped rank may give nothing, and then all that are heard from merely wait."""
    verdict, missing = analysis.verdict, [node for node in nodes if node.note]
    hangs = [rank.history and rank.history.hang for rank in analysis.ranks]
    all_wait = all(hang and not (hang.stuck or hang.silent) for hang in hangs)
    if verdict.cause != "hang" or verdict.rank is not None or not all_wait or len(missing) != 1:
        return verdict
    (node,) = missing
    absent = max(rank.world_size or 0 for rank in analysis.ranks) - len(analysis.ranks)
    if not node.ranks or len(node.ranks) != absent:
        return verdict
    rank = node.ranks[0] if absent == 1 else None
    who = f"the ranks on {node.name}" if rank is None else f"rank {rank}"
    return Verdict(
        "hang",
        f"The job seems to wait for {who}, which gave nothing. On the others: {verdict.summary}",
        f"Look at {who} first: `underrun status` on {node.name} shows a process that is silent. "
        "Resume one that is stopped with `kill -CONT`.",
        rank,
        node=node.name,
    )


def _place(verdict: Verdict, nodes: list[CapturedNode]) -> Verdict:
    """Says where the rank that it names runs, and which nodes it has not heard from."""
    sentences = [verdict.summary]
    if home := next((node for node in nodes if verdict.rank in node.ranks), None):
        sentences.append(f"Rank {verdict.rank} runs on {home.name}.")
    if missing := [node for node in nodes if node.note]:
        sentences.append(f"This leaves out {counted(len(missing), 'node')}: {describe(missing)}.")
    return replace(verdict, summary=" ".join(sentences), node=home.name if home else verdict.node)


def main(directory: Path) -> None:
    confine()
    capture = msgspec.json.decode(sys.stdin.buffer.read(), type=Capture)
    received = directory / JOINING_FILE
    try:
        capture, analysis = join(
            capture, msgspec.msgpack.decode(received.read_bytes(), type=Joining)
        )
        disk.write_file(directory / ANALYSIS_FILE, gzip.compress(msgspec.json.encode(analysis), 3))
    except (UnderrunError, msgspec.DecodeError) as error:
        sys.exit(str(error))
    except MemoryError:
        sys.exit("it ran out of memory")
    finally:
        received.unlink()
    sys.stdout.buffer.write(msgspec.json.encode(capture))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
