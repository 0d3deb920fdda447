"""Jumps the wall clock of the daemon and its jobs alone, through libfaketime."""

import random
import re
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import (
    check_kept,
    finish_unhindered,
    show,
    sound_daemon,
    start,
    start_stepper,
    wait_for_registration,
)
from nvml_double import NvmlDouble
from support import wait_until
from training import TRAINER, wait_for_job

HOUR, DAY = 3600, 86400
OFFSETS_S = (40 * DAY, -HOUR, 0, 120, -120, HOUR, 3650 * DAY, 0, -3650 * DAY, 0)
"""The first is beyond retention's 30 days. The deep past comes last, as its captures expire."""
TRIGGERS = {"hang": {"for": "1m"}, "low_utilization": {"for": "2s"}}


class Clock:
    def __init__(self, directory):
        library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
        assert library, "libfaketime is missing. Install the package faketime."
        self._path = Path(directory, "offset")
        self._path.write_text("+0\n")
        self.env = {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(self._path),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }

    def set(self, offset_s):
        self._path.with_suffix(".new").write_text(f"{offset_s:+d}\n")
        self._path.with_suffix(".new").replace(self._path)
        time.sleep(2)  # The library's cache has expired by then.


def run(short, seed):
    offsets_s, chance = OFFSETS_S[:2] if short else OFFSETS_S, random.Random(seed)
    with tempfile.TemporaryDirectory() as directory:
        clock, nvml = Clock(directory), NvmlDouble(directory)
        with sound_daemon(nvml.env | clock.env, TRIGGERS) as daemon:
            starved = start_stepper(daemon, clock.env)
            if short:
                job = start_stepper(daemon, clock.env)
            else:
                job = start(daemon, *TRAINER, "plain", env=clock.env)
            wait_for_job(daemon, job, job.pid)
            nvml.set(0, utilization=10, processes=[starved.pid])
            finished = wait_until(lambda: daemon.captures("done"), "the starved job's capture")
            for offset_s in offsets_s:
                with ThreadPoolExecutor() as pool:
                    across = pool.submit(daemon.capture, job.pid, duration_s=3)
                    time.sleep(chance.uniform(0, 1.5))
                    clock.set(offset_s)
                after = daemon.capture(job.pid)
                assert abs(after["created_at"] - time.time() - offset_s) < 100, "no jump was seen"
                for capture in (across.result(), after):
                    assert capture["state"] == "done", capture["reason"]
                    check_times(daemon, capture)
                    finished.append(capture)
                check_kept(daemon, finished)
                check_healthy(daemon)
            assert len(daemon.captures()) == len(finished), "a jump fired a trigger"
            late = start_stepper(daemon, clock.env)
            wait_for_registration(daemon, late.pid)
            nvml.set(1, utilization=10, processes=[late.pid])
            wait_until(lambda: len(daemon.captures("done")) > len(finished), "a trigger to fire")
            longest_s = max(map(finish_unhindered, (starved, job, late)))
    show("clock offsets", f"{', '.join(f'{offset_s:+}' for offset_s in offsets_s)} s")
    show("captures across and after them, all kept", len(finished))
    show("longest step of a job", f"{longest_s} s")


def check_times(daemon, capture):
    """A jump may cost a trace, but must not stretch or reverse its steps."""
    (process,) = capture["processes"]
    if "trace" not in process["files"]:
        assert re.search("clock|does not use torch", process["note"]), process["note"]
        return
    events = daemon.evidence(capture, "trace")["traceEvents"]
    steps_s = [e["dur"] / 1e6 for e in events if e.get("name", "").startswith("ProfilerStep#")]
    assert min(steps_s) > 0 and sum(steps_s) < 60, f"the trace's steps last {steps_s} s"


def check_healthy(daemon):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(f"{daemon.url}/-/healthy", timeout=30).close()
