"""Fills, freezes and damages the daemon's disk and the job's, and captures through it all."""

import contextlib
import os
import random
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from common import (
    check_kept,
    check_tidy,
    finish_unhindered,
    show,
    sound_daemon,
    start,
    wait_for_registration,
)
from training import TRAINER, wait_for_job

PAGE = 4096
INODES = 2000


def run(short, seed):
    chance = random.Random(seed)
    with (
        small_disk() as data,
        small_disk() as job_tmp,
        sound_daemon(data_dir=str(data / "data")) as daemon,
    ):
        job = start(daemon, *TRAINER, "plain", env={"TMPDIR": str(job_tmp)})
        wait_for_job(daemon, job, job.pid)
        trial = Trial(daemon, job)
        trial.expect_a_trace()
        for pages in (3,) if short else range(24):  # So each write in turn is the one to fail.
            with full(data, pages):
                trial.attempt("nearly full", "space")
        for inodes in () if short else range(8):
            with out_of_inodes(data, inodes):
                trial.attempt("nearly out of inodes", "space")
        for name, fault, cause in (("full", full, "space"), ("read-only", read_only, "Read-only")):
            with fault(data):
                assert trial.attempt(name, cause)["state"] == "failed"
                trial.restart()
                assert trial.attempt(f"{name} at start", cause)["state"] == "failed"
            trial.expect_a_trace()
        with read_only(job_tmp):  # The agent then saves in /tmp.
            trial.expect_a_trace("job's TMPDIR read-only")
        for name, fault in (("full", full), ("nearly full", nearly_full)):
            with fault(job_tmp):
                (process,) = trial.attempt(f"job's TMPDIR {name}", None)["processes"]
                assert "TMPDIR" in (process["note"] or ""), f"no reason for no trace: {process}"
        for number in range(1 if short else 20):
            trial.damage(data / "data", chance, restart=number % 2 == 0)
        trial.expect_a_trace()
        check_tidy(daemon)
        longest_s = finish_unhindered(job)
    for name, outcomes in trial.outcomes.items():
        show(name, dict(outcomes))
    show("finished captures kept", len(trial.finished))
    show("longest step of the job", f"{longest_s} s")


class Trial:
    def __init__(self, daemon, job):
        self.outcomes, self.finished = {}, []
        self._daemon, self._job = daemon, job

    def attempt(self, name, cause):
        """A capture ends whole, or fails and names the `cause`. Earlier ones stay."""
        capture = self._daemon.capture()
        self.outcomes.setdefault(name, Counter())[capture["state"]] += 1
        if capture["state"] == "done":
            self.finished.append(capture)
        else:
            assert cause and cause in capture["reason"], f"{name}: {capture['reason']}"
        check_kept(self._daemon, self.finished)
        assert self._daemon.metric("underrun_registered_processes") == [1]
        return capture

    def expect_a_trace(self, name="sound"):
        capture = self.attempt(name, None)
        assert capture["processes"][0]["steps"], capture

    def restart(self, meanwhile=lambda: None):
        self._daemon.program.kill()
        meanwhile()
        self._daemon.start()
        wait_for_registration(self._daemon, self._job.pid)

    def damage(self, data_dir, chance, restart):
        def spoil_all():
            for path in data_dir.glob("state/*"):
                spoil(path, chance)

        self.restart(spoil_all) if restart else spoil_all()
        self.expect_a_trace(f"state damaged {'at start' if restart else 'while open'}")


def spoil(path, chance):
    content = bytearray(path.read_bytes() if path.exists() else b"")
    at = chance.randrange(len(content) + 1)
    match chance.choice(("flip", "zero", "noise", "cut", "remove")):
        case "flip":
            for at in chance.sample(range(len(content)), min(len(content), 20)):
                content[at] ^= 1 << chance.randrange(8)
        case "zero":
            content[at : at + PAGE] = bytes(PAGE)
        case "noise":
            content[at : at + PAGE] = chance.randbytes(PAGE)
        case "cut":
            del content[at:]
        case "remove":
            path.unlink(missing_ok=True)
            return
    path.write_bytes(content)


@contextlib.contextmanager
def mounted(path, *arguments):
    subprocess.run(["mount", *arguments, path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@contextlib.contextmanager
def small_disk():
    options = f"size=16m,nr_inodes={INODES}"
    with (
        tempfile.TemporaryDirectory() as directory,
        mounted(Path(directory), "-t", "tmpfs", "-o", options, "tmpfs") as disk,
    ):
        yield disk


def read_only(disk):
    """A remount is refused while a file is being written, so a read-only view covers the disk."""
    return mounted(disk, "--bind", "-o", "ro", disk)


@contextlib.contextmanager
def full(disk, spare_pages=0):
    with tempfile.TemporaryFile(dir=disk) as filler:
        os.posix_fallocate(filler.fileno(), 0, (os.statvfs(disk).f_bavail - spare_pages) * PAGE)
        yield


def nearly_full(disk):
    return full(disk, spare_pages=2)


@contextlib.contextmanager
def out_of_inodes(disk, spare):
    with tempfile.TemporaryDirectory(dir=disk) as directory:
        for number in range(os.statvfs(disk).f_favail - spare):
            Path(directory, str(number)).touch()
        yield
