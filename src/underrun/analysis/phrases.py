"""The phrases that rules and fixes build their sentences from."""

from underrun.records.findings import Finding
from underrun.records.history import History
from underrun.text import counted, duration

_MAX_QUOTED = 70


def took(microseconds: float) -> str:
    return duration(microseconds / 1e6)


def percent(ratio: float) -> str:
    return f"{ratio:.0%}" if ratio >= 0.0095 or ratio == 0 else f"{ratio:.1%}"


def quoted(name: str) -> str:
    return f"`{name if len(name) <= _MAX_QUOTED else name[: _MAX_QUOTED - 1] + '…'}`"


def sentences(*parts: object) -> str:
    """Leaves out whatever is false, so that a part may be written `condition and sentence`."""
    return " ".join(str(part) for part in parts if part)


def share(finding: Finding) -> str:
    """Of a trace's finding: `39% of the time (69 ms a step)`."""
    steps = finding.measurements["steps"]
    amount = f"{took(finding.time_us / steps)} a step" if steps else took(finding.time_us)
    return f"{percent(finding.ratio)} of the time ({amount})"


def worker(finding: Finding) -> str:
    if finding.measurements["on_gpu"]:
        return "GPU"
    return "model's thread" if finding.phase in ("evaluation", "inference") else "training thread"


def waited(finding: Finding) -> str:
    """`The GPU waited 39% of the time (69 ms a step)`."""
    return f"The {worker(finding)} waited {share(finding)}"


def rate(finding: Finding, noun: str) -> str:
    """Its `count` as `12 kernels a step`, or as a total where that reads better."""
    count, steps = finding.measurements["count"], finding.measurements["steps"]
    if steps and count >= round(steps):
        return f"{counted(round(count / steps), noun)} a step"
    return counted(count, noun)


def stalled(finding: Finding, subject: str) -> str:
    """Of the history's finding: `Compilation took 40% of the last 30 s: 12 ms a step.`"""
    m = finding.measurements
    took_share = f"{subject} took {percent(finding.ratio)} of the last {duration(m['window_s'])}"
    if finding.phase == "evaluation":
        passes = "rollouts" if finding.variant == "rollouts" else "evaluation passes"
        return f"{took_share}, in {passes}, which took {percent(m['evaluation_ratio'])} in all."
    if "stalls" not in m:  # It is from stack samples alone.
        return f"{took_share}{', before the first step' * (finding.variant == 'before_steps')}."
    if m["stalls"] == 1:
        pattern = f"one stall of {duration(m['longest_s'])}"
    elif m.get("every_steps", 1) > 1:
        pattern = (
            f"{counted(m['stalls'], 'stall')}, about every {m['every_steps']:,.0f} steps, "
            f"the longest {duration(m['longest_s'])}"
        )
    else:
        pattern = f"{duration(m['mean_s'])} a step"
    return f"{took_share}: {pattern}."


def pace(finding: Finding) -> str | None:
    if "step_s" not in (m := finding.measurements):
        return None
    usual = f", against {duration(m['usual_step_s'])} before" if "usual_step_s" in m else ""
    return f"The mean step is {duration(m['step_s'])}{usual}."


def serving(history: History) -> str | None:
    latency_s = history.latency_s
    if not (history.window_s and "p50" in latency_s and "p95" in latency_s):
        return None
    return (
        f"A call of the model takes {duration(latency_s['p50'])} at the median and "
        f"{duration(latency_s['p95'])} at the 95th percentile, and the job makes "
        f"{history.window_steps / history.window_s:,.1f} a second."
    )
