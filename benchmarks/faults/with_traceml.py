"""Runs a job under TraceML, changed as its manual asks, and scores its final summary."""

import json
import shutil
import signal
import time

from harness import Program
from priority import pass_on_niceness, pinned
from scenarios import SCRIPT
from support import free_port

CHANGES = {
    "import torch\n": "import torch\nimport traceml_ai as traceml\n",
    "    random.seed(RANK)\n": '    random.seed(RANK)\n    traceml.init(mode="auto")\n',
    "            trainer.step(inputs, labels)\n": (
        "            with traceml.trace_step(trainer.model):\n"
        "                trainer.step(inputs, labels)\n"
    ),
}
KINDS = {"input": "INPUT_BOUND", "straggler": "STRAGGLER", "memory_growth": "CREEP"}
"""Its diagnoses that name a cause."""
CATCH_ALL = "RESIDUAL_HEAVY"
"""Its diagnosis for time outside of input, forward, backward and the optimizer."""
HANG_S = 6
"""After this long a hung job is interrupted, as TraceML reports when a job ends."""
TIMEOUT_S = 120


def run(scenario, directory, program):
    source = SCRIPT.read_text()
    for old, new in CHANGES.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (directory / SCRIPT.name).write_text(source)
    shutil.copy(SCRIPT.with_name("models.py"), directory)
    command = [
        *(*pinned(scenario), program, "run", SCRIPT.name, "--run-name=run"),
        *(f"--nproc-per-node={scenario.ranks}", f"--master-port={free_port()}"),
        *(f"--aggregator-port={free_port()}", "--aggregator-bind-host=127.0.0.1"),
        *("--no-save-training-output", "--args", *scenario.arguments),
    ]
    with Program(command, directory / "log", {"OMP_NUM_THREADS": "1"}, cwd=directory) as job:
        deadline, hung_at = time.monotonic() + TIMEOUT_S, None
        while job.process.poll() is None and time.monotonic() < deadline:
            if scenario.cause == "hang" and hung_at is None and "The fault begins" in job.output:
                hung_at = time.monotonic()
            if hung_at and time.monotonic() > hung_at + HANG_S:
                job.process.send_signal(signal.SIGINT)
                hung_at = float("inf")
            pass_on_niceness()
            time.sleep(0.25)
    return score(scenario, directory / "logs" / "run" / "final_summary.json")


def score(scenario, path):
    if not path.exists():
        return {"noticed": False, "named": False, "right": False, "said": "no summary"}
    summary = json.loads(path.read_text())
    diagnosis = summary["primary_diagnosis"]
    kind, ranks = diagnosis["kind"], summary["step_time"]["diagnosis"]["ranks"]
    noticed = kind == CATCH_ALL or any(known in kind for known in KINDS.values())
    named = KINDS.get(scenario.cause, "no such kind") in kind
    return {
        "noticed": noticed,
        "named": named and (scenario.rank is None or ranks[:1] == [scenario.rank]),
        "right": scenario.cause is None and not noticed,  # It gives no line.
        "said": kind,
        "verdict": diagnosis,
    }
