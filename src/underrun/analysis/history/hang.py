"""No step ends: where each process is, and which rank the others wait for."""

import re
from collections import Counter
from collections.abc import Sequence

from underrun.analysis.history import stacks
from underrun.analysis.history.past import Past
from underrun.analysis.wording import quoted, sentences
from underrun.records.analysis import TraceAnalysis
from underrun.records.captures import Verdict
from underrun.records.history import Hang
from underrun.text import counted, duration, printable

# A capture that no hang set off finds one after this long, and this many steps' time.
_LEAST_S = 5.0
_LEAST_STEPS = 10
_MOST_NAMED = 3
_WAIT = re.compile(r"/(threading|queues?|synchronize|_base|subprocess|popen_fork|connection)\.py$")
_NETWORK = re.compile(r"/(socket|ssl|selectors)\.py$")
_TIMEOUT = "Give the call a timeout, so that the job fails instead of holding its GPUs."
_STATES = {
    "data": (
        "waiting for a batch",
        "Look at the Dataset and the storage that it reads. A worker that is forked while a "
        'thread holds a lock never gets it: try `multiprocessing_context="spawn"`, and set '
        "a `timeout`.",
    ),
    "checkpoint": (
        "saving a checkpoint",
        "Check that the file system answers and has room. All ranks must enter a distributed save.",
    ),
    "compile": ("compiling", "Run with `TORCH_LOGS=dynamo,inductor` to see where it stops."),
    "collective": (
        "in a collective",
        "Every rank must call the same collectives in the same order. Look for one under a "
        "condition, or for ranks with different numbers of batches. "
        "`TORCH_DISTRIBUTED_DEBUG=DETAIL` reports a mismatch.",
    ),
    "backward": (
        "in backward",
        "Backward waits for the GPU and for the other ranks' gradients. Look for a rank that has "
        "exited or run out of batches, and for XID errors in dmesg.",
    ),
    "wait": (
        "waiting for another thread or process",
        f"Find what should release it: it may have died, or be waiting for this one. {_TIMEOUT}",
    ),
    "network": ("waiting for the network", _TIMEOUT),
    "other": (
        "blocked or looping",
        f"Find what that line waits for. Threads must take locks in the same order. {_TIMEOUT}",
    ),
}
_STOPPED = "stopped", "Resume it with `kill -CONT`, detach the debugger or thaw the cgroup."
_HOLDS_GIL = "holding the GIL", "A native call has not returned: see `py-spy dump --native`."


def find(past: Past) -> tuple[Hang, Verdict] | None:
    if not _is_hung(past):
        return None
    recording, stack = past.recording, past.training_stack
    line, state = stacks.users_frame(stack), _state(past)
    doing, advice = _STATES[state]
    at = f" at {stacks.location(line)}" if line else ""
    where = f"The training thread is {doing}{at}." if stack else None
    if silence := past.context.silent.get(past.process.pid):
        stopped = any(point.usage and point.usage.stopped for point in past.points[-1:])
        doing, advice = _STOPPED if stopped else _HOLDS_GIL
        silence = printable(f"{silence[:1].upper()}{silence[1:]}.")
        where = sentences(silence, f"It is{at}." if at else None)
    last_s = past.ended_s[-1] if len(past.ended_s) else 0.0
    seen = {frame for sample in past.samples if sample.at_s < last_s for frame in sample.stack}
    strayed = bool(seen) and line not in seen
    waits = state in ("collective", "backward") and not silence
    # Any line can wait for a peer, on a collective's handle or on the GPU, but not a new one.
    stuck = not waits and (state != "other" or (strayed and not past.uses_cuda))
    age_s = recording.step_age_s or past.context.window_s
    since = f" for {duration(age_s)}" if age_s else ""
    after = f", after step {recording.step_count:,}" if recording.step_count else ""
    summary = sentences(f"No step has ended{since}{after}.", where, *_other_threads(past))
    verdict = Verdict("hang", summary, advice, location=stacks.location(line))
    return Hang(doing, waits, stuck, strayed, bool(silence)), verdict


def judge(ranks: Sequence[TraceAnalysis]) -> Verdict | None:
    """The job's verdict, if it hangs."""
    hung = [(rank, rank.history.hang) for rank in ranks if rank.history and rank.history.hang]
    moving = [rank for rank in ranks if rank.history and not rank.history.hang]
    # To wait for a rank that validates or saves is no hang.
    if not hung or (moving and all(hang.waits_for_peers for _, hang in hung)):
        return None
    places = [(hang.doing, rank.verdict.location) for rank, hang in hung]
    crowd = Counter(places)
    suspicion = [
        (
            hang.silent,
            hang.stuck,
            -crowd[place],
            not hang.waits_for_peers,
            hang.strayed,
            hang.doing == _STATES["collective"][0],
            -((rank.history and rank.history.step_count) or 0),
        )
        for (rank, hang), place in zip(hung, places, strict=True)
    ]
    index = suspicion.index(max(suspicion))
    odd, _ = hung[index]
    alike = suspicion.count(suspicion[index])
    if alike == len(ranks):
        return _no_odd_rank(ranks, odd.verdict, crowd)
    name = "One process" if odd.rank is None else f"Rank {odd.rank}"
    crowd.subtract([places[index]])
    summary = sentences(
        f"{name} is the odd one out." if alike == 1 else f"{name} is one of {alike} odd ones out.",
        odd.verdict.summary,
        _crowds(+crowd, "other rank"),
    )
    return Verdict("hang", summary, odd.verdict.advice, odd.rank, odd.verdict.location)


def _is_hung(past: Past) -> bool:
    recording, trigger = past.recording, past.capture.trigger
    if recording.stalled_s is None:  # Its agent gave nothing, or it has made no step.
        return trigger == "hang" or past.process.pid in past.context.silent
    if trigger == "hang":  # It may have moved on since, or be a healthy process of the same job.
        return recording.stalled_s >= (past.context.window_s or 0) / 2
    longest_s = float(past.duration[past.window].max(initial=0))
    return recording.stalled_s >= max(_LEAST_S, _LEAST_STEPS * past.step_s, 2 * longest_s)


def _state(past: Past) -> str:
    stack, phase = past.training_stack, past.recording.phase
    if (activity := stacks.activity(stack)) in ("collective", "backward"):
        return activity
    if phase in ("data", "checkpoint", "compile"):
        return phase
    if any(frame.file.endswith("torch/utils/data/dataloader.py") for frame in stack):
        return "data"
    top = stack[0].file if stack and stack[0].library else ""
    return "wait" if _WAIT.search(top) else "network" if _NETWORK.search(top) else "other"


def _other_threads(past: Past) -> list[str]:
    """Those in the user's code, one of which may hold what the training thread waits for."""
    lines = (
        (thread.name, next(filter(stacks.is_users, past.stack(thread.stack)), None))
        for thread in past.recording.threads
        if not thread.training
    )
    found = [
        f"Thread {quoted(name)} is at {stacks.location(line)}." for name, line in lines if line
    ]
    return found[:_MOST_NAMED]


def _no_odd_rank(
    ranks: Sequence[TraceAnalysis], example: Verdict, crowd: Counter[tuple[str, str | None]]
) -> Verdict:
    absent = max(rank.world_size or 0 for rank in ranks) - len(ranks)
    summary = sentences(
        example.summary,
        f"All {len(ranks)} ranks here are there." if len(crowd) == 1 else _crowds(crowd, "rank"),
        f"The job has {counted(absent, 'more rank')}, on other nodes or gone: the odd one out may "
        "be among them."
        if absent > 0
        else None,
    )
    return Verdict("hang", summary, example.advice, location=example.location)


def _crowds(crowd: Counter[tuple[str, str | None]], noun: str) -> str:
    return sentences(
        *(
            f"{counted(count, noun)} {'is' if count == 1 else 'are'} {doing}"
            f"{f' at {location}' if location else ''}."
            for (doing, location), count in crowd.most_common(_MOST_NAMED)
        )
    )
