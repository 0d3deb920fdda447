"""The conversation with one agent: its reports, and the evidence that it delivers."""

import logging
import time
from collections.abc import AsyncIterator
from typing import get_args

import msgspec

from underrun.daemon.registry import Process
from underrun.daemon.state import State
from underrun.daemon.wire import Wire, decode
from underrun.errors import UnderrunError
from underrun.protocol import PHASES, STEP_BUCKETS_S, ProtocolError
from underrun.records.jobs import Peer
from underrun.records.messages import Captured, Envelope, File, FromAgent, Hello, Report
from underrun.records.snapshot import Progress
from underrun.text import printable
from underrun.triggers.window import Series

log = logging.getLogger(__name__)

_ENVELOPE = msgspec.json.Decoder(Envelope)
_FROM_AGENT = msgspec.json.Decoder(FromAgent)
_KNOWN = {message.__struct_config__.tag for message in get_args(FromAgent)}
_LARGEST = 2**63
_SMALLEST = 1e-30


async def converse(state: State, peer: Peer, hello: Hello, wire: Wire) -> None:
    job = await state.resolver.resolve(peer, hello.claims)
    process = Process(peer, job, hello.torch and printable(hello.torch), wire.send)
    process.rendezvous = hello.claims.get("MASTER_ADDR"), hello.claims.get("MASTER_PORT")
    if earlier := state.registry.processes.get(peer.pid):
        state.registry.remove(earlier)
    state.registry.add(process)
    log.info("Process %d of job %s has registered", peer.pid, job.id)
    try:
        while True:
            body = await wire.message(patient=True)
            if process.gone:
                raise ProtocolError("the process has exited, or registered again")
            process.silent_s = 0.0
            if decode(body, _ENVELOPE).type not in _KNOWN:
                continue  # From a newer agent.
            match decode(body, _FROM_AGENT):
                case Report() as report:
                    _take_report(state, process, report)
                case File() as file:
                    await _take_file(state, process, file, wire)
                case Captured() as captured:
                    if process.delivery and process.delivery.capture_id == captured.id:
                        process.delivery.settle(captured)
    finally:
        state.registry.remove(process)


def _take_report(state: State, process: Process, report: Report) -> None:
    _check(report.progress)
    now, before = time.monotonic(), process.progress
    samples, seconds = report.progress.samples, report.progress.step_seconds - before.step_seconds
    if samples is not None and before.samples is not None and seconds > 0:
        process.samples_per_second = (samples - before.samples) / seconds
    rank_is_new = report.rank != process.report.rank
    process.report, process.reported_at = report, now
    if rank_is_new:
        state.registry.jobs[process.job.id].processes.sort(key=lambda p: p.report.rank or 0)
    state.node.match_gpus(process, report)
    if gpus := [gpu.uuid for uuid in process.gpus if (gpu := state.node.gpu(uuid))]:
        holders = state.tenants.holders
        company = frozenset((u, job) for u in gpus for job in {*holders.get(u, ()), process.job.id})
        if company != process.company:  # Utilization is the sum of everybody's work.
            process.company, process.busy_then, process.watch.utilization = company, None, Series()
    busy = state.node.utilization_since_last_report(process)
    process.watch.observe(now, report.progress, busy, state.settings.triggers)


def _check(progress: Progress) -> None:
    """Its keys become labels, and its numbers are divided by."""
    numbers = [
        *(value for value in msgspec.structs.astuple(progress) if isinstance(value, int | float)),
        *progress.step_buckets,
        *progress.phase_seconds.values(),
        *progress.step_quantiles_s.values(),
    ]
    if not all(number == 0 or _SMALLEST < abs(number) < _LARGEST for number in numbers):
        raise ProtocolError("a report holds a number that is out of range")
    if len(progress.step_buckets) not in (0, len(STEP_BUCKETS_S) + 1):
        raise ProtocolError("a report has the wrong number of buckets")
    if max(len(progress.phase_seconds), len(progress.step_quantiles_s)) > 2 * len(PHASES):
        raise ProtocolError("a report has too many phases or quantiles")


async def _take_file(state: State, process: Process, file: File, wire: Wire) -> None:
    """A file that is no longer wanted, or that the disk refuses, is read and dropped."""
    delivery, name, left = process.delivery, process.file_name(file.kind), file.size

    async def chunks() -> AsyncIterator[bytes]:
        nonlocal left
        while left:
            chunk = await wire.chunk(left)
            left -= len(chunk)
            yield chunk

    process.uploading = True
    if delivery and delivery.capture_id == file.id and file.kind not in delivery.files:
        try:
            await state.storage.write(file.id, name, chunks())
            delivery.files[file.kind] = name
        except UnderrunError as error:
            delivery.files.clear()
            delivery.settle(str(error).rstrip("."))
    async for _ in chunks():
        pass
    process.uploading = False
