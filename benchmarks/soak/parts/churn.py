"""Jobs come and go on eight GPUs. Between rounds the node drains, and the daemon is measured."""

import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
from common import descriptors, private_mib, show, sound_daemon, start, start_stepper
from harness import JOB_PYTHON, PROGRAMS, TRIGGERS
from nvml_double import NvmlDouble
from support import wait_until
from training import START_TIMEOUT_S

from underrun import client
from underrun.records import messages

GPUS = 8
KINDS = {"busy": 12, "killed": 3, "unregistered": 2, "starved": 2, "abandoned": 1}
"""With their weights. An `abandoned` job is killed while it is being captured."""
MAX_GROWTH_MIB = 2.0
SETTINGS = {
    "triggers": {
        **{name: {"enabled": True} for name in TRIGGERS},
        "low_utilization": {"for": "2s"},
        "budget": {"per_node": 10_000, "per_owner": 10_000},
    },
    "retention": {"max_size": "1MiB"},
}


class Rest(NamedTuple):
    daemon_mib: float
    sampler_mib: float
    descriptors: int
    series: int

    def __str__(self):
        memory = f"daemon {self.daemon_mib:.1f} MiB, sampler {self.sampler_mib:.1f} MiB"
        return f"{memory}, {self.descriptors} descriptors, {self.series} series"


def run(short, seed):
    rounds, round_s, warm_rounds = (3, 6, 1) if short else (10, 180, 2)
    with tempfile.TemporaryDirectory() as directory:
        nvml = NvmlDouble(directory, GPUS)
        with sound_daemon(nvml.env, **SETTINGS) as daemon:
            jobs, rests, most_series = Counter(), [], 0
            began = time.monotonic()
            for number in range(rounds):
                deadline = began + (number + 1) * round_s
                with ThreadPoolExecutor(GPUS) as pool:
                    slots = [
                        pool.submit(fill, daemon, nvml, gpu, deadline, f"{seed}-{number}", short)
                        for gpu in range(GPUS)
                    ]
                    while not all(slot.done() for slot in slots):
                        most_series = max(most_series, len(series(daemon)))
                        time.sleep(1)
                jobs += sum((slot.result() for slot in slots), Counter())
                rests.append(measure_at_rest(daemon))
                show(f"after round {number + 1}", rests[-1])
            captures = sum(daemon.metric("underrun_captures_total"))
    show("jobs", f"{jobs.total()} in {rounds} rounds of {round_s} s, {dict(jobs)}")
    show("captures", f"{captures:.0f}")
    show("most series under load", most_series)
    first, last = rests[warm_rounds - 1], rests[-1]
    assert last.daemon_mib - first.daemon_mib < MAX_GROWTH_MIB, "the daemon's memory grows"
    assert last.sampler_mib - first.sampler_mib < MAX_GROWTH_MIB, "the sampler's memory grows"
    assert last.descriptors <= first.descriptors, "descriptors leak"
    assert last.series <= first.series, "series leak"


def fill(daemon, nvml, gpu, deadline, seed, short):
    """Runs one job after another on a GPU. The first on GPU 0 is a torch job."""
    chance, jobs = random.Random(f"{seed}-{gpu}"), Counter()
    kind = "starved" if short and gpu == 0 else "torch" if gpu == 0 else None
    while not jobs or time.monotonic() < deadline:
        kind = kind or chance.choices(list(KINDS), list(KINDS.values()))[0]
        live(daemon, nvml, gpu, kind, chance.uniform(1, 8))
        jobs[kind] += 1
        kind = None
    return jobs


def live(daemon, nvml, gpu, kind, lifetime_s):
    if kind == "torch":
        job = start(daemon, JOB_PYTHON, PROGRAMS / "train.py")
    else:
        job = start_stepper(daemon, env={"UNDERRUN_DISABLE": str(int(kind == "unregistered"))})
        job.wait_for("stepping")
    starved = kind in ("torch", "starved", "abandoned")
    nvml.set(gpu, utilization=10 if starved else 95, processes=[job.pid])
    if starved:
        states = ("recording", "done") if kind == "abandoned" else ("done",)
        wait_until(
            lambda: slowly(capture_state, daemon, job) in states,
            f"a {kind} job's capture",
            START_TIMEOUT_S,
        )
    else:
        time.sleep(lifetime_s)
    if kind in ("killed", "abandoned"):
        job.kill()
    else:
        assert job.finish() == (7 if kind == "torch" else 0), job.output
    nvml.set(gpu, utilization=0, processes=[])


def slowly(ask, *arguments):
    time.sleep(0.5)
    return ask(*arguments)


def capture_state(daemon, job):
    newest = client.ask(daemon.socket, messages.ListCaptures(2 * GPUS), list)
    return next((c["state"] for c in newest if c["pids"] == [job.pid]), None)


def series(daemon):
    return [line for line in daemon.scrape().splitlines() if not line.startswith("#")]


def measure_at_rest(daemon):
    pid = daemon.program.pid
    wait_until(lambda: not any("job_id" in line for line in series(daemon)), "jobs' series to go")
    wait_until(lambda: len(psutil.Process(pid).children()) == 1, "the analyses to end")
    (sampler,) = psutil.Process(pid).children()
    count = len(series(daemon))
    open_files = min(slowly(descriptors, pid) for _ in range(3))  # A cycle opens some briefly.
    return Rest(private_mib(pid), private_mib(sampler.pid), open_files, count)
