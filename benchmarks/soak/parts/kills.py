"""Kills and stops the daemon and its children, while two jobs are captured without a break."""

import contextlib
import itertools
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
from common import (
    check_kept,
    check_tidy,
    finish_unhindered,
    show,
    sound_daemon,
    start,
    start_stepper,
    wait_for_registration,
)
from harness import UNDERRUN, Program
from nvml_double import NvmlDouble
from support import wait_until
from training import TRAINER, check_weights, digests, wait_for_job

from underrun.errors import UnderrunError

SAMPLER, ANALYSIS = "underrun.sampling.nvml", "underrun.monitor.child"
BLOWS = (
    ("daemon", "recording"),
    ("sampler", "recording"),
    ("daemon", "analysing"),
    ("analysis", "analysing"),
    ("daemon", "starting"),
    ("sampler", "analysing"),
    ("daemon", "finished"),
    ("analysis", "analysing"),
)
"""Who is killed, and a random while after what."""
HANG_S = 10


class Captor(threading.Thread):
    """Captures a job until the `with` block ends, and keeps what was announced as done."""

    def __init__(self, daemon, job):
        super().__init__(daemon=True)
        self.finished = []
        self._server, self._job, self._ending = daemon, job, threading.Event()

    def run(self):
        while not self._ending.wait(0.2):
            with contextlib.suppress(UnderrunError):
                if (capture := self._server.capture(self._job.pid))["state"] == "done":
                    self.finished.append(capture)

    def wait_for_another(self):
        count = len(self.finished)
        wait_until(lambda: len(self.finished) > count, "a capture to finish")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, error, *_):
        self._ending.set()
        self.join(0 if error else None)


def run(short, seed):
    kills, stops_s = (5, (HANG_S + 2,)) if short else (200, (1, 3, HANG_S + 2, HANG_S + 2, 60))
    chance = random.Random(seed)
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryDirectory() as job_tmp,
        sound_daemon(NvmlDouble(directory).env, {"hang": {"for": f"{HANG_S}s"}}) as daemon,
    ):
        jobs = start(daemon, *TRAINER, "plain", env={"TMPDIR": job_tmp}), start_stepper(daemon)
        wait_for_job(daemon, jobs[0], jobs[0].pid)
        with Captor(daemon, jobs[0]) as traces, Captor(daemon, jobs[1]) as stacks:
            traces.wait_for_another()
            blows = Counter()
            for victim, point in itertools.cycle(BLOWS):
                blows[victim] += strike(daemon, traces, victim, point, chance)
                if blows.total() == kills:
                    break
            for stop_s in stops_s:
                traces.wait_for_another()
                time.sleep(chance.uniform(0, 1.5))
                daemon.program.process.send_signal(signal.SIGSTOP)
                time.sleep(stop_s)
                daemon.program.process.send_signal(signal.SIGCONT)
            traces.wait_for_another()
        wait_for_registration(daemon, *(job.pid for job in jobs))
        wait_until(lambda: daemon.metric("underrun_source_up", source="nvml") == [1], "NVML")
        assert not sum(daemon.metric("underrun_trigger_firings_total")), (
            "a job was blamed for a stop"
        )
        longest_s = max(map(finish_unhindered, jobs))
        check_tidy(daemon)
        finished = {
            c["id"]: c for c in (*daemon.captures("done"), *traces.finished, *stacks.finished)
        }
        check_kept(daemon, finished.values())
        wait_until(lambda: not helpers(psutil.Process()), "killed daemons' children to end")
        assert not list(Path(job_tmp).glob("underrun-*")), "traces remain in the job's TMPDIR"
        show("kills", f"{blows.total()}, {dict(blows)}")
        show("stops", f"{', '.join(map(str, stops_s))} s")
        show("captures", f"{len(finished)} done and kept, {len(daemon.captures('failed'))} failed")
        show("longest step of a job", f"{longest_s} s")
        check_weights("plain", digests(jobs[0].output))


def strike(daemon, captor, victim, point, chance):
    """Returns whether the victim was still there to be killed."""
    process = psutil.Process(daemon.program.pid)
    if point == "starting":
        daemon.stop()
        with Program([*UNDERRUN, "serve", "--config", daemon.config], daemon.directory / "log"):
            time.sleep(chance.uniform(0, 2))
        daemon.start()
        return True
    if point == "recording":
        wait_until(lambda: any(job["capturing"] for job in daemon.status()["jobs"]), "a capture")
    elif point == "analysing":
        wait_until(lambda: helpers(process, ANALYSIS), "an analysis")
    else:
        captor.wait_for_another()
    time.sleep(chance.uniform(0, 1.5 if victim == "daemon" else 0.3) * chance.random())
    if victim == "daemon":
        process.kill()  # Its children are left to notice.
        daemon.program.wait()
        daemon.start()
        return True
    for child in helpers(process, SAMPLER if victim == "sampler" else ANALYSIS):
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
            return True
    return False


def helpers(parent, *modules):
    """The parent's children that are samplers or analyses."""
    found = []
    for child in parent.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if set(modules or (SAMPLER, ANALYSIS)) & set(child.cmdline()):
                found.append(child)
    return found
