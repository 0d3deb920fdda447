"""The agent's one thread. It samples, reports and uploads, and the job never waits for it."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import pwd
import select
import signal
import sys
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING

from .. import protocol
from ..protocol import Connection, ProtocolError
from . import imports
from .monitor import Monitor
from .request import Capture, Request

if TYPE_CHECKING:
    from .runtime import Agent

REPORT_PERIOD_S = 1.0
RETRY_PERIOD_S = 2.0
SEND_TIMEOUT_S = 10.0
EXIT_TIMEOUT_S = 2.0
"""The longest that an exiting job waits for a capture under way to be sent."""
MIN_SAMPLING_S = 1.0
"""How long stacks are sampled densely for a capture that has no trace."""


class Link(threading.Thread):
    def __init__(self, agent: Agent) -> None:
        super().__init__(name="underrun", daemon=True)
        self._agent = agent
        self._monitor = Monitor(agent.recorder)
        self._connection: Connection | None = None
        self._capture: Capture | None = None
        self._report_at = self._retry_at = 0.0
        self._exiting = False
        self._started_by = threading.get_native_id()

    def run(self) -> None:
        # A signal that landed here would not wake the job's main thread from a blocking call.
        if threading.get_native_id() != self._started_by:  # Under gevent this is no real thread.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if not self._agent.recorder.steps:
            time.sleep(REPORT_PERIOD_S)  # A spawned DataLoader worker is not known for one at once.
        while not _is_loader_worker() and (self._capture or not self._exiting):
            try:
                self._turn()
            except Exception as error:
                if not isinstance(error, (OSError, ProtocolError)):
                    imports.failures[:] = [f"the agent's thread failed: {error!r}"]
                self.disconnect()
                if self._capture:
                    self._end_capture(self._capture)
                time.sleep(REPORT_PERIOD_S)

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def finish(self) -> None:
        """Called as the job exits."""
        self._exiting = True
        if self._capture:
            self.join(EXIT_TIMEOUT_S)

    def _turn(self) -> None:
        wait_s = self._monitor.sample(dense=self._capture is not None)
        if perf_counter() >= self._report_at:
            self._report_at = perf_counter() + REPORT_PERIOD_S
            self._agent.chores_due = True
            self._agent.wake()
            self._report()
        if hooks := self._agent.hooks:
            hooks.watch_overdue_step()
        if self._capture:
            self._tend(self._capture)
        if self._connection is None:
            time.sleep(wait_s)
            return
        poll = select.poll()  # `select` itself fails on a job's thousandth descriptor.
        poll.register(self._connection.socket, select.POLLIN)
        if poll.poll(wait_s * 1000):
            self._handle(self._connection.receive())

    def _report(self) -> None:
        agent = self._agent
        usage = dict(agent.usage)
        gpus = usage.pop("gpus", [])
        progress = {**self._monitor.progress(), **usage}
        if self._connection is None and perf_counter() >= self._retry_at:
            self._retry_at = perf_counter() + RETRY_PERIOD_S
            self._connect()
        if self._connection:
            if not agent.identity and os.environ.get("RANK", "").isdecimal():
                agent.identity["rank"] = int(os.environ["RANK"])
            report = {"type": "report", "progress": progress, "gpus": gpus, **agent.identity}
            self._connection.send({**report, "problems": imports.failures})

    def _connect(self) -> None:
        for path in _socket_paths():
            try:
                self._connection = Connection(path, SEND_TIMEOUT_S)
            except OSError:
                continue
            if protocol.peer_credentials(self._connection.socket)[1] in _trusted_uids():
                hello = {"type": "hello", "protocol": protocol.VERSION}
                claims = {n: os.environ[n][:256] for n in protocol.CLAIMS if n in os.environ}
                torch = getattr(sys.modules.get("torch"), "__version__", None)
                self._connection.send({**hello, "claims": claims, "torch": torch})
                return
            self.disconnect()

    def _handle(self, message: protocol.Message | bytes) -> None:
        if isinstance(message, dict) and message.get("type") == "capture":
            if self._capture:  # The daemon has given up on it.
                self._end_capture(self._capture)
            capture = self._capture = Capture(Request.from_message(message))
            if not capture.request.steps:
                capture.finish()
            elif self._agent.tracer is None:
                capture.finish("no trace, as the process does not use torch")
            else:
                self._agent.tracer.begin(capture)
                self._agent.wake()

    def _tend(self, capture: Capture) -> None:
        now, request = perf_counter(), capture.request
        waited_s = now - max(capture.asked_at, self._agent.recorder.step_ended_at)
        if not capture.finished and self._exiting:
            capture.finish("no trace, as the job exited first")
        elif not capture.finished and waited_s > request.patience_s:
            capture.finish(f"no trace, as no step ended in {waited_s:.0f} s")
        sampled = now - capture.asked_at > MIN_SAMPLING_S
        if capture.finished and (capture.directory or sampled or self._exiting):
            self._upload(capture)
            self._end_capture(capture)

    def _upload(self, capture: Capture) -> None:
        recording = {**self._monitor.recording(), **self._agent.identity}
        files: dict[str, Iterable[bytes]] = {"recording": _gzip([json.dumps(recording).encode()])}
        if capture.directory:
            from .evidence import read_trace  # Not every process has torch.

            files["trace"] = _gzip(read_trace(capture))
        if capture.memory_snapshot:
            files["memory"] = [capture.memory_snapshot]
        for kind, pieces in files.items():
            data = b"".join(pieces)
            if len(data) > protocol.MAX_FILE_BYTES:
                capture.notes.append(
                    f"no {kind}, as it is over {protocol.MAX_FILE_BYTES >> 20} MiB"
                )
            elif connection := self._connection:
                header = {"type": "file", "id": capture.request.id, "kind": kind}
                connection.send({**header, "size": len(data)})
                for chunk in protocol.chunks(data):
                    connection.send_frame(chunk)
        if self._connection:
            self._connection.send(capture.result())

    def _end_capture(self, capture: Capture) -> None:
        self._capture = None
        capture.finish()
        capture.discard_trace()
        with contextlib.suppress(AttributeError, OSError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)


def _gzip(pieces: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(level=3, wbits=zlib.MAX_WBITS | 16)
    yield from map(compressor.compress, pieces)
    yield compressor.flush()


def _is_loader_worker() -> bool:
    worker = sys.modules.get("torch.utils.data._utils.worker")
    return getattr(worker, "_worker_info", None) is not None


def _socket_paths() -> list[str]:
    if named := os.environ.get("UNDERRUN_SOCKET"):
        return [named]
    published = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    if published.endswith(protocol.BOOTSTRAP_SUFFIX):
        return [published.removesuffix(protocol.BOOTSTRAP_SUFFIX)]
    return [protocol.SYSTEM_SOCKET, protocol.user_socket()]


def _trusted_uids() -> set[int]:
    """A container may not know the service user by name, but it owns the code that is running."""
    trusted = {0, os.geteuid()}
    with contextlib.suppress(OSError):
        trusted.add(os.stat(__file__).st_uid)
    with contextlib.suppress(KeyError):
        trusted.add(pwd.getpwnam(protocol.SERVICE_USER).pw_uid)
    return trusted
