"""Another job's process works on the same GPU, and the job's steps wait for their turn.

Where the history has steps without that work, they show what it costs. Where it has none, the
neighbours must take a large part of a GPU that has no time to spare.
"""

from typing import Any

import numpy as np

from underrun.analysis.evidence.history import BUSY, SLOWER, RecordingView
from underrun.analysis.evidence.neighbours import SharedGpu
from underrun.analysis.intervals import Floats, Mask
from underrun.analysis.phrases import percent, quoted, sentences
from underrun.analysis.rules import hang, idle, memory_growth
from underrun.analysis.rules.base import MAIN_SHARE, Rule, found, with_measurements
from underrun.records.findings import Finding
from underrun.text import counted, duration, size

MOST_NAMED = 3
LARGE_SHARE = 0.3
"""Of the GPU's time. With no steps to compare, neighbours that take less are not blamed."""
_RECENT_S = 15.0
"""How far back a capture looks that no trigger gave a window."""
_LEAST_S = 2.0
"""The driver's figures lag by up to a second, so a shorter stretch of steps shows nothing."""
_OWN_SLOWDOWN = 1.5


def find(history: RecordingView) -> Finding | None:
    shared = {neighbour.gpu for neighbour in history.context.neighbours}
    uuids = sorted(shared.intersection(history.process.gpus))
    if not (uuids and history.steps):
        return None
    if any(rule.RULE.find(history) for rule in (idle, hang, memory_growth)):
        return None
    findings = filter(None, (_on_gpu(history, SharedGpu(history, uuid)) for uuid in uuids))
    return max(findings, key=lambda f: f.measurements["taken_ratio"], default=None)


def _on_gpu(history: RecordingView, gpu: SharedGpu) -> Finding | None:
    steps = _to_explain(history, gpu)
    crowded = steps & (gpu.taken >= MAIN_SHARE)
    if history.duration[crowded].sum() < _LEAST_S:
        return None
    quiet = gpu.taken <= _mean(history, gpu.taken, crowded) / 3
    quiet[0] = False  # It may be the job's first.
    if history.duration[quiet & ~crowded].sum() >= _LEAST_S:
        finding = _slowed(history, gpu, steps, crowded, quiet & ~crowded)
    else:
        finding = _always(history, gpu, steps)
    return finding and with_measurements(
        finding,
        gpu_index=gpu.index,
        window_s=history.duration[steps].sum(),
        utilization_ratio=_mean(history, gpu.utilization, steps),
        measured=gpu.is_measured,
        **_named(history, gpu, steps),
    )


def _to_explain(history: RecordingView, gpu: SharedGpu) -> Mask:
    """The window's steps, from the neighbours' arrival if they have stayed."""
    steps: Mask = history.window & np.isfinite(gpu.taken)
    asked = not history.context.window_s
    if asked:
        steps &= history.ended_s >= history.trigger_s - max(_RECENT_S, 3 * history.step_s)
    if not len(crowded := np.flatnonzero(steps & (gpu.taken >= MAIN_SHARE))):
        return steps
    longest_break_s = (history.began_s[crowded[1:]] - history.ended_s[crowded[:-1]]).max(initial=0)
    if history.duration[steps & (np.arange(len(steps)) > crowded[-1])].sum() > max(
        _LEAST_S, 2 * longest_break_s
    ):
        return np.zeros_like(steps) if asked else steps  # It is over.
    since = steps & (np.arange(len(steps)) >= crowded[0])
    lasts = history.duration[since].sum() >= MAIN_SHARE * history.duration[steps].sum()
    return since if lasts else steps


def _slowed(
    history: RecordingView, gpu: SharedGpu, steps: Mask, crowded: Mask, quiet: Mask
) -> Finding | None:
    """Steps beside the neighbours' work take longer, by about as much as that work can explain."""
    step_s, usual_s = history.duration[crowded].mean(), history.duration[quiet].mean()
    added_s = history.other[crowded].mean() - history.other[quiet].mean()
    lost = added_s * crowded.sum() / history.duration[steps].sum()
    # The rest of what was added is in the stalls that the agent times, which are the job's own.
    if lost < MAIN_SHARE or added_s < (step_s - usual_s) / 2 or step_s < SLOWER * usual_s:
        return None
    if gpu.is_measured:
        taken = _mean(history, gpu.taken, crowded)
    else:
        # The job's own work fills less of a longer step. The rest of a busy GPU is not the job's.
        busy = _mean(history, gpu.utilization, crowded)
        taken = busy - _mean(history, gpu.utilization, quiet) * usual_s / step_s
        since_arrival_s = np.median(history.duration[gpu.taken >= MAIN_SHARE])
        if busy < BUSY or since_arrival_s < SLOWER * usual_s:
            return None
    if taken < added_s / step_s / 2:
        return None
    share = history.duration[crowded].sum() / history.duration[steps].sum()
    return found(
        "slowed", taken_ratio=taken * share, lost_ratio=lost, step_s=step_s, usual_step_s=usual_s
    )


def _always(history: RecordingView, gpu: SharedGpu, steps: Mask) -> Finding | None:
    taken, step_s = _mean(history, gpu.taken, steps), history.duration[steps].mean()
    if not gpu.is_measured or taken < LARGE_SHARE or _mean(history, gpu.utilization, steps) < BUSY:
        return None
    stalled = 1 - history.other[steps].mean() / step_s
    # Steps that slowed while the neighbours stayed as they were did so for another reason.
    slowed = history.usual_s and step_s >= _OWN_SLOWDOWN * history.usual_s
    before = history.before & np.isfinite(gpu.taken)
    if slowed and before.any() and taken - _mean(history, gpu.taken, before) < MAIN_SHARE:
        return None
    if stalled >= taken * (1 - stalled):
        return None
    return found("always", taken_ratio=taken, step_s=step_s)


def _mean(history: RecordingView, ratios: Floats, steps: Mask) -> float:
    return float(np.average(ratios[steps], weights=history.duration[steps]))


def _named(history: RecordingView, gpu: SharedGpu, steps: Mask) -> dict[str, Any]:
    """The busiest first, and none that only holds memory."""
    ratios = [_mean(history, np.nan_to_num(taken), steps) for taken in gpu.each]
    working = [i for i in np.argsort(ratios)[::-1] if ratios[i] >= max(ratios) / 10]
    named = []
    for index in working[:MOST_NAMED]:
        fields = ("pid", "name", "job_id", "user", "memory_used_bytes")
        known = {name: getattr(gpu.neighbours[index], name) for name in fields}
        known["utilization_ratio"] = round(ratios[index], 4) if gpu.is_measured else None
        named.append({name: value for name, value in known.items() if value is not None})
    return {"neighbours": named, "neighbour_count": len(working)}


def describe(finding: Finding) -> str:
    m = finding.measurements
    gpu = f"GPU {m['gpu_index']}" if "gpu_index" in m else "the job's GPU"
    who = "Another process" if m["neighbour_count"] == 1 else "Other processes"
    names = [_name(neighbour) for neighbour in m["neighbours"]]
    if more := m["neighbour_count"] - len(names):
        names.append(f"and {counted(more, 'other')}")
    return sentences(
        f"{who} took {'' if m['measured'] else 'an estimated '}{percent(m['taken_ratio'])} of "
        f"{gpu} over {duration(m['window_s'])}: {'; '.join(names)}.",
        finding.variant == "slowed"
        and f"A step takes {duration(m['step_s'])} beside that work, against "
        f"{duration(m['usual_step_s'])} without it.",
        f"The GPU's utilization of {percent(m['utilization_ratio'])} includes that work.",
    )


def _name(neighbour: dict[str, Any]) -> str:
    used = neighbour.get("memory_used_bytes")
    holds = f", which holds {size(used)}" if used else ""
    if "pid" not in neighbour:
        return f"a process of another user or container{holds}"
    name = f" ({quoted(neighbour['name'])})" if "name" in neighbour else ""
    user = f" of {neighbour['user']}" if "user" in neighbour else ""
    return f"process {neighbour['pid']}{name}{user}, in job {neighbour['job_id']}{holds}"


def next_step(finding: Finding) -> str | None:
    if all("pid" in neighbour for neighbour in finding.measurements["neighbours"]):
        return None
    return "An administrator can see whose it is, in the daemon's log or with `nvidia-smi`."


RULE = Rule(describe, next_step, find=find)
