"""What the parts share: jobs, checks, and the way to print a figure."""

import contextlib
import gzip
import json
import re
import sys
import threading
import time
from pathlib import Path

import psutil
from harness import Daemon
from support import wait_until

from underrun import client
from underrun.records import messages
from underrun.records.captures import ANALYSIS_FILE

PROGRAMS = Path(__file__).parent / "programs"
MIB = 2**20
HELD_UP_S = 8.0
"""Under the 10 s that an agent waits for its socket, and over what a loaded machine delays."""
_STARTING = threading.Lock()


def show(name, value):
    print(f"{name}: {value}", flush=True)


@contextlib.contextmanager
def sound_daemon(*arguments, **settings):
    """A daemon that must log no exception."""
    with Daemon(*arguments, **settings) as daemon:
        try:
            yield daemon
        except BaseException:
            print(f"The daemon's log ends:\n{daemon.program.output[-2000:]}")
            raise
        check_log(daemon)


def check_log(daemon):
    _, found, rest = daemon.program.output.partition("Traceback")
    assert not found, f"the daemon logged an exception:\n{found}{rest[:3000]}"


def start(daemon, *command, env=None):
    """`Daemon.run`, from any thread."""
    with _STARTING:
        return daemon.run(*command, env=env)


def start_stepper(daemon, env=None):
    """A job without torch, which starts in a hundredth of the time."""
    env = {"UNDERRUN_SOCKET": str(daemon.socket), **(env or {})}
    return start(daemon, sys.executable, PROGRAMS / "stepper.py", env=env)


def finish_unhindered(job):
    """Ends the job, and returns its longest step in seconds."""
    assert job.finish() == 0, job.output
    longest_s = float(re.search(r"longest step ([\d.]+)", job.output)[1])
    assert longest_s < HELD_UP_S, f"a step took {longest_s} s"
    return longest_s


def private_mib(pid):
    """Its anonymous memory, which neither the page cache nor other processes can move."""
    memory = psutil.Process(pid).memory_info()
    return (memory.rss - memory.shared) / MIB


def descriptors(pid):
    return psutil.Process(pid).num_fds()


def wait_for_registration(daemon, *pids):
    def registered():
        return set(pids) <= {process["pid"] for process in daemon.processes() if process["steps"]}

    wait_until(registered, f"processes {pids} to register")


def check_kept(daemon, finished):
    """Each is listed as it was announced, and its files are whole."""
    listed = {capture["id"]: capture for capture in daemon.captures()}
    for capture in finished:
        assert listed.get(capture["id"]) == capture, f"capture {capture['id']} is lost or changed"
        names = [name for process in capture["processes"] for name in process["files"].values()]
        for name in (*names, ANALYSIS_FILE):
            data = b"".join(client.stream(daemon.socket, messages.GetFile(capture["id"], name)))
            json.loads(gzip.decompress(data))
            time.sleep(0.02)  # The daemon takes 50 connections a second.


def check_tidy(daemon):
    wait_until(lambda: not daemon.captures("recording"), "every capture to end")
    assert not list(Path(daemon.settings["data_dir"]).glob("captures/*/.*")), "partial files remain"
