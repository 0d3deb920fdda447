"""No step ends: what the process is doing, and whether that could be a wait for its peers."""

import math
import re

from underrun.analysis.evidence import stacks, workers
from underrun.analysis.evidence.history import RecordingView
from underrun.analysis.phrases import quoted, sentences
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding
from underrun.text import counted, duration

MOST_NAMED = 3
# A capture that no hang set off finds one after this long, and this many steps' time.
_LEAST_S = 5.0
_LEAST_STEPS = 10
_AT_REST_CORES = 0.05
_WAIT = re.compile(r"/(threading|queues?|synchronize|_base|subprocess|popen_fork|connection)\.py$")
_NETWORK = re.compile(r"/(socket|ssl|selectors)\.py$")

# The variants. Nodes of every release send these as `Hang.doing`, so they never change.
COLLECTIVE, BACKWARD = "in a collective", "in backward"
DATA, SAVING, COMPILING = "waiting for a batch", "saving a checkpoint", "compiling"
WAITING, NETWORK = "waiting for another thread or process", "waiting for the network"
OTHER, STOPPED, HOLDS_GIL = "blocked or looping", "stopped", "holding the GIL"
JOINING = "waiting for the other ranks to start"
_BY_ACTIVITY = {"collective": COLLECTIVE, "backward": BACKWARD}
_BY_PHASE = {"data": DATA, "checkpoint": SAVING, "compile": COMPILING}


def find(history: RecordingView) -> Finding | None:
    if not has_stopped(history):
        return None
    recording, line = history.recording, stacks.users_line(history.training_stack)
    variant = doing = _doing(history)
    if silent := history.process.pid in history.context.silent:
        stopped = any(point.usage and point.usage.stopped for point in history.points[-1:])
        variant = STOPPED if stopped else HOLDS_GIL
    last_s = history.ended_s[-1] if len(history.ended_s) else 0.0
    if doing == DATA:
        loading = (s for loader in recording.loaders for s in workers.loading(history, loader))
        line = workers.users_line([sample for sample in loading if sample.at_s > last_s]) or line
    seen = {(f.file, f.line) for s in history.samples if s.at_s < last_s for f in s.stack}
    strayed = bool(seen) and not (line and (line.file, line.line) in seen)
    waits = variant in (COLLECTIVE, BACKWARD, JOINING)
    # One of the other threads in the user's code may hold what the training thread waits for.
    others = [(t.name, history.stack(t.stack)) for t in recording.threads if not t.training]
    lines = [(name, stacks.users_line(stack, installed_too=False)) for name, stack in others]
    return found(
        variant,
        line,
        waits_for_peers=waits,
        # Any line can wait for a peer, on a collective's handle or on the GPU, but not a new one.
        stuck=not waits and (doing != OTHER or (strayed and not history.uses_cuda)),
        strayed=strayed,
        silent=silent,
        step_age_s=recording.step_age_s or history.context.window_s or None,
        step_count=recording.step_count or None,
        has_stack=bool(history.training_stack),
        threads=[[name, str(line)] for name, line in lines if line][:MOST_NAMED],
    )


def has_stopped(history: RecordingView) -> bool:
    recording, trigger = history.recording, history.capture.trigger
    if history.traced_steps:
        return False
    if recording.samples and (recording.stalled_s is None or recording.work == "uncounted"):
        return _stands_still(history)
    if recording.stalled_s is None:  # Its agent gave nothing.
        return trigger == "hang" or history.process.pid in history.context.silent
    if trigger == "hang":  # It may have moved on since, or be a healthy process of the same job.
        return recording.stalled_s >= (history.context.window_s or 0) / 2
    longest_s = float((history.ended_s - history.began_s)[history.window].max(initial=0))
    return recording.stalled_s >= max(_LEAST_S, _LEAST_STEPS * history.step_s, 2 * longest_s)


def _stands_still(history: RecordingView) -> bool:
    """With no steps to go by: its stack has not moved, and it waits rather than works."""
    stack, now_s = history.training_stack, history.recording.now_s
    moved_s = max((s.at_s for s in history.samples if s.stack != stack), default=-math.inf)
    first_s = min((sample.at_s for sample in history.samples), default=now_s)
    since_s = max(moved_s, first_s)
    if now_s - since_s < max(_LEAST_S, (now_s - max(first_s, history.start_s)) / 2):
        return False
    doing, cores = _doing(history), history.rate(lambda usage: usage.cpu_seconds)
    if doing in (JOINING, COLLECTIVE) or stacks.awaits_a_command(stack):
        return True
    # A loop over a slow loader is at one place too. The cores include those of child processes.
    at_rest = doing != OTHER if cores is None else cores < _AT_REST_CORES
    return at_rest and doing not in (DATA, BACKWARD, SAVING, COMPILING)


def _doing(history: RecordingView) -> str:
    stack, phase = history.training_stack, history.recording.phase
    if any(frame.function == "init_process_group" for frame in stack):
        return JOINING
    if known := _BY_ACTIVITY.get(stacks.activity(stack)) or _BY_PHASE.get(phase or ""):
        return known
    if any(frame.file.endswith("torch/utils/data/dataloader.py") for frame in stack):
        return DATA
    top = stack[0].file if stack and stack[0].library else ""
    return WAITING if _WAIT.search(top) else NETWORK if _NETWORK.search(top) else OTHER


def describe(finding: Finding) -> str:
    if finding.source == "ranks":
        return _describe_ranks(finding)
    m, at = finding.measurements, f" at {finding.site}" if finding.site else ""
    since = f" for {duration(m['step_age_s'])}" if "step_age_s" in m else ""
    after = f", after step {m['step_count']:,}" if "step_count" in m else ""
    if finding.variant == STOPPED:
        where = f"The process is stopped{at}, by a signal, a debugger or a frozen cgroup."
    elif finding.variant == HOLDS_GIL:
        where = f"The process holds the GIL in native code{at}, so its agent cannot run."
    else:
        where = m["has_stack"] and f"The training thread is {finding.variant}{at}."
    threads = (f"Thread {quoted(name)} is at {location}." for name, location in m["threads"])
    return sentences(f"No step has ended{since}{after}.", where, *threads)


def _describe_ranks(finding: Finding) -> str:
    m = finding.measurements
    if finding.variant == "absent":
        return f"The job seems to wait for {_absent(finding)}, which gave nothing."
    name = f"Rank {m['rank']}" if "rank" in m else "One process"
    odd = "the odd one" if m["alike"] == 1 else f"one of {m['alike']} odd ones"
    noun = "other rank" if finding.variant == "odd_rank" else "rank"
    return sentences(
        finding.variant == "odd_rank" and f"{name} is {odd} out.",
        *(
            f"{counted(count, noun)} {'is' if count == 1 else 'are'} {doing}"
            f"{f' at {location}' if location else ''}."
            for count, doing, location in m["groups"]
        ),
        m.get("absent_ranks")
        and f"The job has {counted(m['absent_ranks'], 'more rank')}, on other nodes or gone: the "
        "odd one out may be among them.",
    )


def next_step(finding: Finding) -> str | None:
    if finding.variant == "absent":
        return (
            f"Look at {_absent(finding)} first: `underrun status` on its node shows a process "
            "that is silent. Resume one that is stopped with `kill -CONT`."
        )
    return _NEXT_STEPS.get(finding.variant or "")


def _absent(finding: Finding) -> str:
    m = finding.measurements
    return f"rank {m['rank']}" if "rank" in m else f"the ranks on {m['node']}"


_TIMEOUT = "Give the call a timeout, so that the job fails instead of holding its GPUs."
_NEXT_STEPS = {
    DATA: "Look at the Dataset and the storage that it reads. A worker that is forked while a "
    'thread holds a lock never gets it: try `multiprocessing_context="spawn"`, and set a '
    "`timeout`.",
    SAVING: "Check that the file system answers and has room. All ranks must enter a distributed "
    "save.",
    COMPILING: "Run with `TORCH_LOGS=dynamo,inductor` to see where it stops.",
    COLLECTIVE: "Every rank must call the same collectives in the same order. Look for one under a "
    "condition, or for ranks with different numbers of batches. `TORCH_DISTRIBUTED_DEBUG=DETAIL` "
    "reports a mismatch.",
    JOINING: "Check that every rank has started, with the same `MASTER_ADDR`, `MASTER_PORT` and "
    "`WORLD_SIZE`, and that the nodes can reach that port. Give `init_process_group` a `timeout`.",
    BACKWARD: "Backward waits for the GPU and for the other ranks' gradients. Look for a rank that "
    "has exited or run out of batches, and for XID errors in dmesg.",
    WAITING: "Find what should release it: it may have died, or be waiting for this one. "
    + _TIMEOUT,
    NETWORK: _TIMEOUT,
    OTHER: f"Find what that line waits for. Threads must take locks in the same order. {_TIMEOUT}",
    STOPPED: "Resume it with `kill -CONT`, detach the debugger or thaw the cgroup.",
    HOLDS_GIL: "A native call has not returned: see `py-spy dump --native`.",
}

RULE = Rule(describe, next_step, find=find)
