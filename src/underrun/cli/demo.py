"""`underrun demo`."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click
from rich.console import Group
from rich.live import Live
from rich.text import Text

from underrun import bootstrap, client
from underrun.cli import common
from underrun.cli.stored_captures import StoredCaptures
from underrun.errors import UnderrunError
from underrun.records.captures import Capture
from underrun.records.messages import GetStatus, ListCaptures
from underrun.records.status import Status
from underrun.report.captures import print_capture
from underrun.report.status import status_view
from underrun.settings.paths import may_be_listening

T = TypeVar("T")
TIMEOUT_S = 85
SETTINGS = """\
listen: 127.0.0.1:0
socket: underrun.sock
data_dir: data
triggers:
  warmup: 3s
  low_utilization: {for: 5s}
  utilization_drop: {for: 5s}
  slowdown: {for: 5s, factor: 2}
"""
SHOWN_METRICS = (
    "underrun_gpu_utilization_ratio", "underrun_cpu_utilization_ratio",
    "underrun_process_steps_total", "underrun_registered_processes",
)  # fmt: skip


@click.command("demo")
@common.html_option
def command(html: Path | None) -> None:
    """Watch a real training job turn slow, be captured unasked, and get its verdict."""
    if importlib.util.find_spec("torch") is None:
        raise UnderrunError("The demo trains a model, so it needs torch: `pip install torch`.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with _Demo() as demo:
        capture = demo.play()
        analysis = StoredCaptures(demo.socket).analysis(capture)
    click.echo()
    print_capture(capture, common.console(), analysis)
    if html:
        common.write_report(html, analysis, f"Capture {capture.id}", capture)


class _Demo(contextlib.ExitStack):
    """A daemon and a job in a temporary directory, which all end with the `with` block."""

    def __init__(self) -> None:
        super().__init__()
        # TMPDIR may be too long a path for a socket.
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.socket = self._directory / "underrun.sock"
        self._live = Live(console=common.console(), auto_refresh=False, transient=True)
        self._children: list[subprocess.Popen[bytes]] = []
        self._began = time.monotonic()

    def play(self) -> Capture:
        config = self._directory / "settings.yaml"
        config.write_text(SETTINGS)
        self._say("Starting a daemon, with its triggers shortened from minutes to seconds.")
        self._start("underrun", "serve", "--config", str(config))
        self._wait_for(lambda: may_be_listening(self.socket) and self._status().listen)
        job = self._start("underrun.cli.demo_job", **bootstrap.variables(self.socket, chosen=True))
        if job.stdout and job.stdout.readline().strip() == b"cuda":
            self._say("Training an unmodified job on the GPU.")
        else:
            self._say("There is no GPU, so the job trains on the CPU, and step time is the signal.")
        if self._live.console.is_terminal:
            self.enter_context(self._live)
        baseline = self._wait_for(self._baseline)
        self._say(f"It has a baseline: {baseline}. Now its input turns slow.", metrics=True)
        job.send_signal(signal.SIGUSR1)
        first = self._wait_for(self._captures)[-1]
        self._say(f"{first.trigger} fires: {first.reason}. Capturing.", metrics=True)
        return self._wait_for(lambda: [c for c in self._captures() if c.state == "done"])[0]

    def _start(self, module: str, *arguments: str, **variables: str) -> "subprocess.Popen[bytes]":
        log = self.enter_context((self._directory / "log").open("a"))
        command = [sys.executable, "-m", module, *arguments]
        environment = {**os.environ, "UNDERRUN_DISABLE": "0", **variables}
        child = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log)
        self._children.append(self.enter_context(child))
        self.callback(child.terminate)
        return child

    def _wait_for(self, condition: Callable[[], T | None]) -> T:
        while not (found := condition()):
            late = time.monotonic() - self._began > TIMEOUT_S
            if late or any(child.poll() is not None for child in self._children):
                log = (self._directory / "log").read_text(errors="replace")[-2000:]
                raise UnderrunError(f"The demo did not get to its end. Its log ends:\n{log}")
            if self._live.is_started:
                view = Group("", status_view(self._status()), "", self._metrics())
                self._live.update(view, refresh=True)
            time.sleep(0.25)
        return found

    def _say(self, sentence: str, metrics: bool = False) -> None:
        self._live.console.print(Text(f"{time.monotonic() - self._began:3.0f} s  {sentence}"))
        if metrics and not self._live.is_started:
            self._live.console.print(self._metrics())

    def _status(self) -> Status:
        return client.ask(self.socket, GetStatus(), Status)

    def _captures(self) -> list[Capture]:
        return client.ask(self.socket, ListCaptures(), list[Capture])

    def _baseline(self) -> str | None:
        states = [each for job in self._status().jobs for each in job.triggers]
        return next((s.reason for s in states if (s.trigger, s.state) == ("slowdown", "ok")), None)

    def _metrics(self) -> Text:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self._status().listen}/metrics", timeout=5) as response:
            lines = response.read().decode().splitlines()
        return Text("\n".join(f"  {x}" for x in lines if x.startswith(SHOWN_METRICS)), "dim")
