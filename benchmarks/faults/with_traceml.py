"""Runs a job under TraceML, changed as its manual asks, and reads its final summary."""

import json
import re
import shutil
import signal
import time

from harness import Program
from scenarios import JOBS
from support import free_port
from watch import ENVIRONMENT, JobFailed, onset_at, wait

CAUSES = {"INPUT_BOUND": "input", "STRAGGLER": "straggler", "CREEP": "memory_growth"}
"""Its diagnoses that name a cause."""
CATCH_ALL = "RESIDUAL_HEAVY"
"""Its diagnosis for time outside of input, forward, backward and the optimizer."""
HANG_S = 6
"""After this long a hung job is interrupted, as TraceML reports when a job ends."""


def instrumented(script):
    """A loop marks its step with a comment. Trainer and Lightning jobs need no change."""
    model = "trainer.model" if script == "train.py" else "model"
    step, traced = r"(?m)^( +)(.*)  # one step$", rf"\1with traceml.trace_step({model}):\n\1    \2"
    source, loops = re.subn(step, traced, (JOBS / script).read_text())
    main = 'if __name__ == "__main__":\n'
    start = '    import traceml_ai as traceml\n\n    traceml.init(mode="auto")\n'
    return source.replace(main, main + start) if loops else source


def run(program, form, directory, scratch):
    shutil.copytree(JOBS, scratch, dirs_exist_ok=True)
    (scratch / form.script).write_text(instrumented(form.script))
    command = [
        *(program, "run", form.script, "--run-name=run", f"--logs-dir={directory}"),
        *(f"--nproc-per-node={form.ranks}", f"--master-port={free_port()}"),
        *(f"--aggregator-port={free_port()}", "--aggregator-bind-host=127.0.0.1"),
        *("--no-save-training-output", "--args", *form.arguments),
    ]
    with Program(command, directory / "log", ENVIRONMENT, cwd=scratch) as job:
        interrupted = False

        def finished():
            nonlocal interrupted
            if form.hangs and not interrupted and time.time() > (onset_at(job) or 1e99) + HANG_S:
                job.process.send_signal(signal.SIGINT)
                interrupted = True
            return job.process.poll() is not None

        result = wait(job, finished)
    if job.process.returncode and not interrupted:
        raise JobFailed(f"Its exit status was {job.process.returncode}")
    return result | _read(directory / "run" / "final_summary.json")


def _read(path):
    if not path.exists():
        return {"noticed": False, "said": "no summary"}
    summary = json.loads(path.read_text())
    diagnosis = summary["primary_diagnosis"]
    cause = next((cause for kind, cause in CAUSES.items() if kind in diagnosis["kind"]), None)
    ranks = summary["step_time"]["diagnosis"]["ranks"] if cause == "straggler" else []
    return {
        "noticed": bool(cause) or diagnosis["kind"] == CATCH_ALL,
        "said": diagnosis["kind"],
        "cause": cause,
        "rank": next(iter(ranks), None),
        "verdict": diagnosis,
    }
