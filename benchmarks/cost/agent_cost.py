"""What the agent adds to a step, what a capture takes from a job, and how soon a verdict comes."""

import json
import signal
import statistics
import sys
import time
from pathlib import Path

from harness import Daemon
from support import free_port, wait_until

JOB = Path(__file__).with_name("job.py")
USUAL_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": None}
RUNS = 3
TOOLS = ("underrun", "traceml", "gpuprof")


def per_step(scratch, peers):
    with Daemon() as daemon:
        for kind, what in (("step", "an optimizer's step"), ("fetch", "that and a fetch")):
            runs = [overhead(daemon, scratch, peers, "underrun", kind) for _ in range(RUNS)]
            added_us = medians(runs)["added_us"]
            yield f"Added to {what}: {added_us:.1f} µs", None
        rounds = [[overhead(daemon, scratch, peers, t, "full") for t in TOOLS] for _ in range(RUNS)]
    ours, *others = map(medians, zip(*rounds, strict=True))
    yield f"The agent's thread: {ours['thread_share']:.2%} of a core", None
    for peer, theirs in zip(TOOLS[1:], others, strict=True):
        yield f"{peer} adds to a training step: {describe(theirs)}", None
    # By shares of the twin's step, as the machine's pace changes from one process to the next.
    cheapest = min(theirs["share"] for theirs in others)
    figure = f"{describe(ours)}; {ours['share'] / cheapest:.2f} of the cheapest peer's share"
    yield f"The agent adds: {figure}", ours["share"] <= cheapest / 5


def overhead(daemon, scratch, peers, tool, kind):
    ports = (f"--master-port={free_port()}", f"--aggregator-port={free_port()}")
    bind = "--aggregator-bind-host=127.0.0.1"
    traceml = (peers.program("traceml"), "run", JOB, *ports, bind, "--args")
    launchers = {"underrun": (sys.executable, JOB), "gpuprof": (peers.program("python"), JOB)}
    env = {**USUAL_ALLOCATOR, "PYTHONPATH": "", "UNDERRUN_SOCKET": daemon.socket}
    output = scratch / "result.json"
    output.unlink(missing_ok=True)
    command = (*launchers.get(tool, traceml), "overhead", tool, kind, output)
    with daemon.run(*command, env=env, cwd=scratch):
        result = json.loads(wait_until(lambda: output.exists() and output.read_text(), tool, 300))
    return {**result, "share": result["added_us"] / result["plain_us"]}


def medians(runs):
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def describe(result):
    return "{added_us:.1f} µs of {plain_us:.0f}, {share:.1%}".format_map(result)


def pause(*_):
    for events in (1_000, 4_000, 9_000, 20_000):
        with Daemon() as daemon:
            job = daemon.run(sys.executable, JOB, "events", events, env=USUAL_ALLOCATOR)
            daemon.wait_for_steps(job, 30)
            captures = [daemon.capture() for _ in range(5)]
            steps = captures[0]["processes"][0]["steps"]
            found = len(daemon.evidence(captures[0], "trace")["traceEvents"]) / steps
        pauses = [capture["processes"][0]["pause_s"] * 1000 for capture in captures]
        figure = f"first {pauses[0]:.0f} ms, longest of five {max(pauses):.0f} ms"
        yield f"Pause, {steps} steps of {found:,.0f} events: {figure}", None


def latency(*_):
    with Daemon(triggers={"slowdown": {"for": "3s", "factor": 3}}) as daemon:
        job = daemon.run(sys.executable, JOB, "events", 4_000, env=USUAL_ALLOCATOR)
        wait_until(lambda: daemon.trigger("slowdown")["state"] == "ok", "a baseline")
        job.process.send_signal(signal.SIGUSR1)
        (capture,) = wait_until(lambda: daemon.captures("done"), "a verdict")
        took_s = time.time() - capture["created_at"]
        events = daemon.evidence(capture, "trace")["traceEvents"]
    steps_s = sum(e["dur"] for e in events if e["name"].startswith("ProfilerStep#")) / 1e6
    yield (f"Firing to verdict: {steps_s:.2f} s of steps + {took_s - steps_s:.2f} s", None)
