"""Runs a job, unmodified, under a real daemon, and scores its first capture."""

import re
import shutil
import time

from harness import JOB_PYTHON, Daemon
from priority import pass_on_niceness, pinned
from scenarios import SCRIPT
from support import free_port

TRIGGERS = {
    "warmup": "1s",
    "slowdown": {"for": "3s"},
    "hang": {"for": "4s"},
    "memory_growth": {"for": "8s"},
}
"""The default thresholds, over shorter times."""
TIMEOUT_S = 120


def run(scenario, directory):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={scenario.ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [JOB_PYTHON, *(launcher if scenario.ranks > 1 else []), SCRIPT, *scenario.arguments]
    with Daemon(triggers=TRIGGERS) as daemon:
        # The harness sets that variable to catch memory errors, and it slows every allocation.
        job = daemon.run("env", "-u", "MALLOC_MMAP_THRESHOLD_", *pinned(scenario), *command)
        deadline, onset = time.monotonic() + TIMEOUT_S, None
        while time.monotonic() < deadline and not daemon.captures("done"):
            if job.process.poll() is not None and not daemon.captures("recording"):
                break
            if onset is None and "The fault begins" in job.output:
                onset = time.time()
            pass_on_niceness()
            time.sleep(0.25)
        if job.process.poll():
            raise RuntimeError(f"{scenario.name} failed:\n{job.output}")
        captures = daemon.captures()
        shutil.copytree(daemon.directory / "data" / "captures", directory, dirs_exist_ok=True)
    return _score(scenario, captures[-1] if captures else None, onset)


def _score(scenario, capture, onset):
    if capture is None:
        return {"noticed": False, "named": False, "right": not scenario.cause, "said": "no capture"}
    verdict = capture["verdict"] or {"cause": "failed"}
    line = re.search(rf"{SCRIPT.name}:(\d+) in ", verdict.get("location", ""))
    after_s = capture["created_at"] - onset if onset else None
    noticed = not scenario.cause or (after_s or 0) > 0
    named = noticed and (verdict["cause"], verdict.get("rank")) == (scenario.cause, scenario.rank)
    return {
        "noticed": noticed,
        "named": named,
        "right": named and bool(line) and int(line[1]) in scenario.lines,
        "said": verdict["cause"],
        "after_s": after_s,
        "reason": capture["reason"],
        "verdict": verdict,
    }
