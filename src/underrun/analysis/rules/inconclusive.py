"""The evidence cannot be right about an idle GPU, or cannot say why it idles."""

from collections.abc import Iterator

from underrun.analysis import names
from underrun.analysis.events import Kind
from underrun.analysis.evidence.trace import PAUSE_US, TraceView
from underrun.analysis.intervals import Intervals, following
from underrun.analysis.phrases import sentences, share, took, waited
from underrun.analysis.rules.base import Rule, found
from underrun.analysis.rules.healthy import TRACE_THE_GPU, no_stall
from underrun.records.findings import Finding
from underrun.text import counted

SIGN = r"^(Activity Buffer Request|Buffer Flush)$"
_LOST_SHARE = 0.5
"""With more of its kernels missing than this, a recording has failed."""


def claim(trace: TraceView, unclaimed: Intervals) -> Intervals:
    if not trace.has_gpu:
        return Intervals.of()
    if not len(trace.all_host):
        return trace.pauses
    lost = trace.lost_launches.start
    after_lost = Intervals.of(lost, following(trace.gpu.start, lost, trace.end))
    profiler = trace.all_host.named(SIGN).time
    return (after_lost - trace.pauses) | trace.unseen_work | profiler


def measure_trace(trace: TraceView, time: Intervals) -> Finding:
    if not len(trace.all_host):
        return found("no_host_events")
    if (trace.all_host.named(SIGN).time & time).total > time.total / 2:
        return found("profiler")
    return found("unseen_work", lost_launches=len(trace.lost_launches))


def flaws(trace: TraceView) -> Iterator[Finding]:
    """What keeps the recording from supporting a verdict: `any`, a `fault`, or `healthy`."""
    lost, launches = len(trace.lost_launches), len(trace.kernel_launches)
    if trace.raw.cut_short and not trace.has_gpu:
        yield found("cut_short", spoils="any" if trace.raw.devices or launches else "healthy")
    if trace.raw.thinned:
        yield found("thinned", spoils="fault")
    if lost > _LOST_SHARE * launches:
        yield found("lost_kernels", spoils="any", launches=launches, lost_launches=lost)
    ran = trace.has_gpu or trace.host.is_kind(Kind.OP).any()
    if not ran and not trace.host.is_named(names.STEP).any():
        yield found("no_ops", spoils="any")
    # A window shorter than one pause of the host cannot show that there are none.
    if trace.window.total < PAUSE_US:
        yield found("too_short", spoils="healthy", window_us=trace.window.total)
    if trace.host_only:
        yield found("host_only", spoils="healthy")


def describe(finding: Finding) -> str:
    m = finding.measurements
    match finding.variant:
        case "no_host_events":
            return f"{waited(finding)} in long gaps, and the trace has no host events to say why."
        case "profiler":
            return f"{waited(finding)} for the profiler itself."
        case "unseen_work":
            return sentences(
                f"For {share(finding)} the trace shows an idle GPU that had work queued or a host "
                "waiting for it, so the GPU was running something that the trace lacks.",
                m["lost_launches"]
                and f"The kernels of {counted(m['lost_launches'], 'launch')} are missing.",
            )
        case "lost_kernels":
            return (
                f"The host launched {counted(m['launches'], 'kernel')}, and the trace lacks "
                f"{m['lost_launches']:,} of them. The recording failed: it does not show an idle "
                "GPU."
            )
        case "too_short":
            return f"The trace covers {took(m['window_us'])}, too little to show that all is well."
        case "no_steps":
            where = finding.site and f"The training thread is at {finding.site}."
            return sentences("No whole step was recorded.", where)
        case "slower" | "gpu_unseen" | "gpu_idle" | "gpu_busy" | "samples":
            return no_stall(finding)
    return _FLAWS.get(finding.variant or "", "The trace spans no time.").format_map(m)


_FLAWS = {
    "cut_short": "The file ends before any GPU events, which the profiler writes last.",
    "thinned": "Most events were taken out of this file after it was recorded, so its gaps prove "
    "nothing. At face value the cause is {apparent_cause}.",
    "no_ops": "The trace has no tensor ops and no GPU work.",
    "host_only": "The job uses a GPU, but only its host was recorded. The host spends its time in "
    "ops, and may be either feeding the GPU or waiting for it.",
}
_NEXT_STEPS = {
    "no_host_events": "Profile again with both `ProfilerActivity.CPU` and `ProfilerActivity.CUDA`.",
    "profiler": "Profile more steps, after a warmup step of `torch.profiler.schedule`.",
    "unseen_work": "Check with `nvidia-smi` whether another process shares this GPU. If none does, "
    "profile again with fewer steps after a warmup step, and use the file as the profiler wrote "
    "it.",
    "cut_short": "Copy the whole file, or export the trace again to a disk with room for it.",
    "thinned": "Analyse the trace as the profiler wrote it.",
    "lost_kernels": "Profile again with no other profiler attached, such as Nsight, and look for "
    "CUPTI errors in the job's output.",
    "no_ops": "Start the profiler on the thread that runs the model: it misses other threads' ops.",
    "host_only": "Profile again with `ProfilerActivity.CUDA`.",
    "no_steps": "Capture again once the job makes steps. A loop that calls neither an optimizer "
    "nor a module must call `underrun.step()`.",
    "samples": "A trace would show small kernels, syncs and copies. For one, the job must run with "
    "the agent and make steps.",
    "slower": "Profile the job, and use `underrun analyze`.",
    "gpu_idle": "Look at what the job does between its steps, or trace more of them.",
    "gpu_busy": "Check with `nvidia-smi` whether another process shares this GPU.",
    "gpu_unseen": f"Small kernels, syncs and copies remain. {TRACE_THE_GPU}",
}

RULE = Rule(
    describe,
    lambda finding: _NEXT_STEPS.get(finding.variant or "", "Profile a few whole steps."),
    SIGN,
    claim,
    measure_trace,
)
