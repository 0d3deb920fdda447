"""Gives a dead process's pid to a newcomer at once. Nothing of the one may pass to the other."""

import re
import sys
import tempfile
import time
from pathlib import Path

import pytest
from common import (
    PROGRAMS,
    finish_unhindered,
    show,
    sound_daemon,
    start,
    start_stepper,
    wait_for_registration,
)
from nvml_double import NvmlDouble
from support import wait_until

from underrun.errors import UnderrunError

LAST_PID = Path("/proc/sys/kernel/ns_last_pid")
"""Of this part's own PID namespace."""


def run(short, seed):
    with tempfile.TemporaryDirectory() as directory:
        nvml = NvmlDouble(directory)
        with sound_daemon(nvml.env) as daemon:
            cases = {
                "by another job": lambda: by_another_job(daemon),
                "while a silent child holds the socket": lambda: by_a_bystander(daemon, "silent"),
                "while a child reports on": lambda: by_a_bystander(daemon, "reporting"),
                "by an unregistered user of the GPU": lambda: on_the_gpu(daemon, nvml),
            }
            times = 1 if short else 10
            for name, case in cases.items():
                for _ in range(times):
                    case()
                show(f"pids reused {name}", times)


def replace(old, begin):
    """Kills `old` alone, and has `begin` start a process with its pid."""
    old.process.kill()
    old.wait()
    time.sleep(0.02)  # Start times are in hundredths of a second.
    for _ in range(100):
        LAST_PID.write_text(str(old.pid - 1))
        if (new := begin()).pid == old.pid:
            return new
        new.kill()  # A thread or a child of the daemon took the pid.
        time.sleep(0.1)
    pytest.fail(f"pid {old.pid} never came free")


def job_ids(daemon):
    return {job["job"]["id"] for job in daemon.status()["jobs"] if job["processes"]}


def by_another_job(daemon):
    old = start_stepper(daemon)
    wait_for_registration(daemon, old.pid)
    before = job_ids(daemon)
    new = replace(old, lambda: start_stepper(daemon))
    wait_until(lambda: (now := job_ids(daemon)) and not now & before, "a job of its own")
    wait_for_registration(daemon, new.pid)
    capture = daemon.capture(new.pid)
    assert capture["state"] == "done" and capture["job"]["id"] not in before, capture
    finish_unhindered(new)
    wait_until(lambda: not job_ids(daemon), "the job to leave")


def by_a_bystander(daemon, heir):
    """The bystander is never captured, and the dead process leaves the list."""
    old = start(daemon, sys.executable, PROGRAMS / "bequeather.py", daemon.socket, heir)
    old.wait_for("forked")
    wait_for_registration(daemon, old.pid)
    new = replace(old, lambda: start(daemon, "sleep", "600"))
    wait_until(lambda: not job_ids(daemon), f"a dead process with a {heir} child to leave")
    with pytest.raises(UnderrunError, match="not a registered process"):
        daemon.capture(new.pid)
    new.kill()


def on_the_gpu(daemon, nvml):
    def holders():
        return set(re.findall(r'job_id="([^"]+)"', daemon.scrape()))

    old = start(daemon, "sleep", "600")
    nvml.set(0, processes=[old.pid])
    before = wait_until(holders, "the GPU's holder")
    new = replace(old, lambda: start(daemon, "sleep", "600"))
    wait_until(lambda: (now := holders()) and not now & before, "the GPU's new holder")
    new.kill()
    nvml.set(0, processes=[])
    wait_until(lambda: not holders(), "the GPU to be free")
