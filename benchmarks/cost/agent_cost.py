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


def per_step(scratch, peers):
    with Daemon() as daemon:
        env = {**USUAL_ALLOCATOR, "PYTHONPATH": "", "UNDERRUN_SOCKET": daemon.socket}

        def measure(tool, kind):
            output, results = scratch / "result.json", []
            for _ in range(RUNS):
                ports = (f"--master-port={free_port()}", f"--aggregator-port={free_port()}")
                launcher = {
                    "underrun": (sys.executable, JOB),
                    "gpuprof": (peers / "python", JOB),
                    "traceml": (
                        peers / "traceml",
                        "run",
                        JOB,
                        *ports,
                        "--aggregator-bind-host=127.0.0.1",
                        "--args",
                    ),
                }[tool]
                output.unlink(missing_ok=True)
                with daemon.run(*launcher, "overhead", tool, kind, output, env=env, cwd=scratch):
                    wait_until(lambda: output.exists() and output.read_text(), tool, 300)
                results.append(json.loads(output.read_text()))
            return {key: statistics.median(r[key] for r in results) for key in results[0]}

        step, fetch = (measure("underrun", kind)["added_us"] for kind in ("step", "fetch"))
        yield f"Added to an optimizer's step: {step:.1f} µs", step < 3
        yield f"Added to a step and its fetch: {fetch:.1f} µs", fetch < 5
        ours = measure("underrun", "full")
        share = ours["thread_share"]
        yield f"The agent's thread: {share:.2%} of a core", share < 0.003
        for peer in ("traceml", "gpuprof"):
            theirs = measure(peer, "full")["added_us"]
            figure = (
                f"Added to a {ours['plain_us']:.0f} µs training step: {ours['added_us']:.1f} µs"
            )
            yield f"{figure}; {peer} {theirs:.0f} µs", ours["added_us"] <= theirs / 10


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
        yield f"Pause, {steps} steps of {found:,.0f} events: {figure}", max(pauses) < 250


def latency(*_):
    with Daemon(triggers={"slowdown": {"for": "3s", "factor": 3}}) as daemon:
        job = daemon.run(sys.executable, JOB, "events", 4_000, env=USUAL_ALLOCATOR)
        wait_until(lambda: daemon.trigger("slowdown")["state"] == "ok", "a baseline")
        job.process.send_signal(signal.SIGUSR1)
        (capture,) = wait_until(lambda: daemon.captures("done"), "a verdict")
        took_s = time.time() - capture["created_at"]
        events = daemon.evidence(capture, "trace")["traceEvents"]
    steps_s = sum(e["dur"] for e in events if e["name"].startswith("ProfilerStep#")) / 1e6
    yield (
        f"Firing to verdict: {steps_s:.2f} s of steps + {took_s - steps_s:.2f} s",
        took_s < steps_s + 3,
    )
