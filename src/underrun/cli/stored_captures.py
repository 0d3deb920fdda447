"""Reads stored captures from the daemon or, when none runs, from the user's own store."""

import io
import os
from pathlib import Path

import click

from underrun import client, stored
from underrun.errors import UnderrunError
from underrun.records.analysis import Analysis
from underrun.records.captures import ANALYSIS_FILE, Capture
from underrun.records.messages import GetCapture, GetFile, ListCaptures
from underrun.settings.paths import default_data_dir, find_socket, may_be_listening
from underrun.store.layout import Layout
from underrun.store.store import NO_MATCH, id_matching
from underrun.text import printable


class StoredCaptures:
    """A socket that the user has named stands for some other daemon, whose store is unknown."""

    def __init__(self, socket: Path | None) -> None:
        self._socket = socket
        self._own: Layout | None = None
        named = socket or os.environ.get("UNDERRUN_SOCKET")
        if not (named or may_be_listening(find_socket(None))):
            directory = default_data_dir()
            if os.access(directory / "captures", os.R_OK):
                self._own = Layout(directory)
                self._own.check_format()
                click.echo(printable(f"underrun: No daemon runs. Reading {directory}."), err=True)

    def all(self) -> list[Capture]:
        """Newest first."""
        if self._own is None:
            return client.ask(self._socket, ListCaptures(), list[Capture])
        captures = filter(None, map(self._own.read, self._own.ids()))
        return sorted(captures, key=lambda capture: (capture.created_at, capture.id), reverse=True)

    def get(self, capture_id: str) -> Capture:
        if self._own is None:
            return client.ask(self._socket, GetCapture(capture_id), Capture)
        whole_id = id_matching(capture_id, self._own.ids())
        if capture := whole_id and self._own.read(whole_id):
            return capture
        raise UnderrunError(NO_MATCH.format(printable(capture_id)))

    def analysis(self, capture: Capture) -> Analysis:
        try:
            analysis: Analysis = stored.decode(
                ANALYSIS_FILE, self._analysis_file(capture), Analysis
            )
        except UnderrunError as error:
            if capture.state != "done" or isinstance(error, client.DaemonUnreachable):
                raise
            raise UnderrunError(stored.analysis_lost(capture, error)) from error
        return analysis

    def _analysis_file(self, capture: Capture) -> Path | io.BytesIO:
        if self._own:
            return self._own.evidence_path(capture.id, ANALYSIS_FILE)
        return io.BytesIO(b"".join(client.stream(self._socket, GetFile(capture.id, ANALYSIS_FILE))))
