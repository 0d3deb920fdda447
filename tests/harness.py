"""Real daemons and real jobs, for tests and benchmarks. Each ends with its `with` block."""

import contextlib
import gzip
import json
import os
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from support import wait_until

from underrun import bootstrap, client
from underrun.errors import UnderrunError
from underrun.records import messages
from underrun.triggers.table import TRIGGERS

UNDERRUN = (sys.executable, "-m", "underrun")
JOB_PYTHON = os.environ.get("UNDERRUN_TEST_PYTHON", sys.executable)
"""Runs the jobs. Another interpreter, with only torch installed, tests another torch."""
PROGRAMS = Path(__file__).parent / "programs"
NO_TRIGGERS = {name: {"enabled": False} for name in TRIGGERS}


def underrun(*arguments, **options):
    command = [*UNDERRUN, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


class Program:
    """A process in a group of its own, with its output in a file."""

    def __init__(self, command, log, env=None, **options):
        self._log = Path(log)
        variables = {**os.environ, **(env or {})}  # `None` unsets one.
        with self._log.open("a") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env={name: str(value) for name, value in variables.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )
        self.pid = self.process.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, text):
        with contextlib.suppress(pytest.fail.Exception):  # The output says more.
            wait_until(lambda: self.process.poll() is not None or text in self.output)
        assert text in self.output, self.output

    def wait(self):
        return self.process.wait(timeout=120)

    def finish(self):
        """Asks it to end, and returns its exit status."""
        self.process.terminate()
        return self.wait()

    def kill(self):
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):  # torchrun's ranks leave the group.
                for child in psutil.Process(self.pid).children(recursive=True):
                    child.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Daemon(contextlib.ExitStack):
    """Triggers are off unless `triggers` names them. Other keywords are settings."""

    def __init__(self, env=None, triggers=None, **settings):
        super().__init__()
        # pytest's own directories are too deep for a socket, and closed to other users.
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.directory.chmod(0o755)
        self.socket = self.directory / "run" / "underrun.sock"
        self.config = self.directory / "settings.yaml"
        self.settings = {
            "listen": "127.0.0.1:0",
            "socket": str(self.socket),
            "data_dir": str(self.directory / "data"),
            "triggers": {"warmup": "0s", **NO_TRIGGERS, **(triggers or {})},
            **settings,
        }
        self._env = env
        self._jobs = 0
        self.log = ""
        """All that it logged, once it has ended."""
        self.callback(self._keep_log)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def start(self):
        self.config.write_text(yaml.safe_dump(self.settings))
        command = [*UNDERRUN, "serve", "--config", self.config]
        self.program = self.enter_context(Program(command, self.directory / "log", self._env))
        wait_until(lambda: self.program.process.poll() is not None or self._address(), "a daemon")
        assert self.program.process.poll() is None, self.program.output
        self.url = f"http://{self._address()}"

    def stop(self):
        assert self.program.finish() == 0, self.program.output

    def run(self, *command, env=None, **options):
        """Starts a command as `underrun run` would, without the cost of starting that."""
        self._jobs += 1
        variables = {
            **bootstrap.variables(self.socket, chosen=True),
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            "MALLOC_MMAP_THRESHOLD_": "4096",  # Turns a use after free into a crash.
            **(env or {}),
        }
        log = self.directory / f"job{self._jobs}.log"
        return self.enter_context(Program(command, log, variables, **options))

    def train(self, program, *arguments, steps=3, **options):
        """Starts one of tests/programs, and waits until the daemon has seen it make `steps`."""
        job = self.run(JOB_PYTHON, PROGRAMS / program, *arguments, **options)
        self.wait_for_steps(job, steps)
        return job

    def wait_for_steps(self, job, steps):
        def reached():
            assert job.process.poll() is None, job.output
            return any(p["pid"] == job.pid and p["steps"] >= steps for p in self.processes())

        wait_until(reached, f"{steps} steps")

    def cli(self, command, *arguments, **options):
        return underrun(command, "--socket", self.socket, *arguments, **options)

    def json(self, command, *arguments):
        result = self.cli(command, "--json", *arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def status(self):
        return client.ask(self.socket, messages.GetStatus(), dict)

    def processes(self):
        return [process for job in self.status()["jobs"] for process in job["processes"]]

    def trigger(self, name):
        """Its state in the first job."""
        states = [state for job in self.status()["jobs"] for state in job["triggers"]]
        return next((s for s in states if s["trigger"] == name), {"state": None, "reason": ""})

    def captures(self, state=None):
        found = client.ask(self.socket, messages.ListCaptures(), list)
        return [capture for capture in found if state in (None, capture["state"])]

    def capture(self, pid=None, **options):
        command = messages.TakeCapture(messages.Target(pid), messages.CaptureOptions(**options))
        (capture,) = client.ask(self.socket, command, list)
        return capture

    def evidence(self, capture, kind, process=0):
        """A stored `trace` or `recording`, decoded."""
        name = capture["processes"][process]["files"][kind]
        data = b"".join(client.stream(self.socket, messages.GetFile(capture["id"], name)))
        return json.loads(gzip.decompress(data))

    def scrape(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/metrics", timeout=30) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        """The values of the series that have these labels."""
        samples = (s for f in text_string_to_metric_families(self.scrape()) for s in f.samples)
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    def _keep_log(self):
        with contextlib.suppress(FileNotFoundError):
            self.log = (self.directory / "log").read_text(errors="replace")

    def _address(self):
        with contextlib.suppress(UnderrunError):
            return self.status()["listen"]
