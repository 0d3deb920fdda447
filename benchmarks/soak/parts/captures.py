"""Captures real jobs over and over, each beside a hazard, with freed memory unmapped."""

import os
import re
import signal
import statistics
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from common import private_mib, show, sound_daemon, start
from support import free_port
from training import TRAINER, check_weights, digests, wait_for_job

from underrun import client
from underrun.records import messages

OPTIONS = ({}, {"steps": 2, "stacks": True, "shapes": True}, {}, {"memory": True, "flops": True})
MAX_GROWTH_MIB = 8.0


def run(short, seed):
    compiler = "aot_eager" if short else "inductor"
    counts = {"collectives": 250, "forking_workers": 300, compiler: 300, "own_profilers": 150}
    with sound_daemon(retention={"max_size": "8MiB"}) as daemon, ThreadPoolExecutor() as pool:
        runs = {
            hazard: pool.submit(
                overlap_profilers if hazard == "own_profilers" else capture_often,
                *(daemon, hazard, 4 if short else count),
            )
            for hazard, count in counts.items()
        }
        weights = {hazard: digests(future.result()) for hazard, future in runs.items()}
    check_weights(compiler, weights.pop(compiler))
    check_weights("plain", set.union(*weights.values()))


def capture_often(daemon, hazard, count):
    """Returns what the job printed."""
    ranks = start_ranks(daemon, hazard, 2 if hazard == "collectives" else 1)
    job_id = [wait_for_job(daemon, rank, rank.pid) for rank in ranks].pop()
    outcomes, memory = Counter(), []
    for number in range(count):
        outcomes[capture(daemon, ranks[0], job_id, OPTIONS[number % len(OPTIONS)])] += 1
        memory.append(max(private_mib(rank.pid) for rank in ranks))
    for rank in ranks:
        rank.process.terminate()
    for rank in ranks:
        assert rank.wait() == 0, rank.output[-3000:]
    fifth = max(count // 5, 1)
    early, late = statistics.median(memory[fifth : 2 * fifth]), statistics.median(memory[-fifth:])
    show(hazard, f"{count} captures, {dict(outcomes)}; memory {early:.1f} to {late:.1f} MiB")
    assert outcomes["traced"] > 0, f"{hazard} was never traced"
    assert late - early < MAX_GROWTH_MIB, f"the memory of {hazard} grows"
    return "".join(rank.output for rank in ranks)


def overlap_profilers(daemon, hazard, count):
    """Each life is captured as it starts a profiler of its own, and once more afterwards."""
    (parent,) = start_ranks(daemon, hazard, 1)
    outcomes, lives = Counter(), count // 2
    for life in range(lives):
        parent.wait_for(f" lives life {life}\n")
        pid = int(re.search(rf"(\d+) lives life {life}\n", parent.output)[1])
        job_id = wait_for_job(daemon, parent, pid)
        outcomes[capture(daemon, parent, job_id, {"steps": 10})] += 1
        parent.wait_for(f"life {life} profiled")
        outcomes[capture(daemon, parent, job_id, {})] += 1
        if life == lives - 1:
            parent.process.terminate()
        os.kill(pid, signal.SIGTERM)
    assert parent.wait() == 0, parent.output[-3000:]
    show(hazard, f"{count} captures, {dict(outcomes)}; {lives} overlaps")
    return parent.output


def start_ranks(daemon, hazard, count):
    env = {"UNDERRUN_RUN_ID": hazard, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if count == 1:
        return [start(daemon, *TRAINER, hazard, env=env)]
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    return [start(daemon, *TRAINER, hazard, env=env | {"RANK": str(n)}) for n in range(count)]


def capture(daemon, program, job_id, options):
    command = messages.TakeCapture(messages.Target(job=job_id), messages.CaptureOptions(**options))
    (taken,) = client.ask(daemon.socket, command, list)
    assert taken["state"] == "done", f"{taken['reason']}\n{program.output[-3000:]}"
    return "traced" if all(process["steps"] for process in taken["processes"]) else "stacks only"
