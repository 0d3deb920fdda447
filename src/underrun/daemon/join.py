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
from underrun.records.captures import ANALYSIS_FILE, Capture, CapturedNode
from underrun.records.cluster import JOINING_FILE, Joining, Summary, describe, reason_for
from underrun.store import disk

MAX_PROCESSES = 256
"""In the job's record, which the daemon decodes for each listing. The analysis has every rank."""


def join(capture: Capture, joining: Joining) -> tuple[Capture, JobAnalysis]:
    from underrun.analysis import combine  # After the limits are set.

    nodes, summaries = _open(joining)
    if not summaries:
        raise UnderrunError(f"no node gave a summary: {describe(nodes)}")
    analysis = combine([rank for summary in summaries for rank in _ranks(summary)], nodes)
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
        verdict=analysis.verdict,
        processes=tuple(processes),
        nodes=tuple(nodes),
    )
    return capture, analysis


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
