"""The analysis of one trace."""

import re

import numpy as np
from msgspec.structs import replace

from underrun.analysis import account, figures, names, timeline, verdict
from underrun.analysis.events import Kind, Trace
from underrun.analysis.scene import PAUSE_US, Scene
from underrun.analysis.steps import find_steps
from underrun.analysis.wording import percent, took
from underrun.records.analysis import TraceAnalysis
from underrun.records.captures import Verdict
from underrun.text import counted, printable

# A recording always loses a few kernels at its edges.
_LOST_WARNING_SHARE = 0.05
_LOST_FAILURE_SHARE = 0.5
# A window shorter than one pause of the host cannot show that there are none.
_SHORTEST_US = PAUSE_US
_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_]?(\d{1,9})", re.IGNORECASE)
_UNJUDGED = Verdict("inconclusive", "", "")


def analyze_trace(trace: Trace, file: str, max_spans: int = timeline.MAX_SPANS) -> TraceAnalysis:
    scene = Scene(trace)
    top_ops = figures.top_ops(scene)  # First, as it needs the most memory and the scene grows.
    steps = find_steps(scene)
    charged = account.settle(scene)
    named_rank = _RANK_IN_NAME.search(file)
    breakdown_us = {part: round(time.total, 3) for part, time in charged.items()}
    analysis = TraceAnalysis(
        verdict=_UNJUDGED,
        warnings=(*trace.warnings, *_warnings(scene)),
        window_us=round(sum(breakdown_us.values()), 3),
        breakdown_us=breakdown_us,
        gpu=figures.gpu_figures(scene),
        file=printable(file),
        events=trace.event_count,
        rank=int(named_rank[1]) if trace.rank is None and named_rank else trace.rank,
        world_size=trace.world_size,
        findings=account.findings(scene, charged, steps),
        step_us=steps.mean_us,
        step_count=len(steps),
        steps=figures.step_figures(scene, steps, charged),
        top_ops=top_ops,
        flops=figures.flop_figures(scene, steps),
        timeline=timeline.draw(scene, charged, max_spans),
        host_only=scene.host_only,
    )
    judged = verdict.judge(analysis)
    return replace(analysis, verdict=_doubt(scene, judged) or judged)


def _warnings(scene: Scene) -> list[str]:
    warnings = []
    lost, launches = len(scene.lost_launches), len(scene.kernel_launches)
    if lost > _LOST_WARNING_SHARE * launches:
        warnings.append(f"The kernels of {lost:,} of {counted(launches, 'launch')} are missing.")
    if scene.gpu_stops_early:
        warnings.append("GPU events stop before the last steps, which were left out.")
    if (idle_us := min(scene.epilogue_us, scene.host.end.max(initial=0) - scene.end)) > PAUSE_US:
        warnings.append(
            f"The last step ends in {took(idle_us)} without an op, unlike the others. That was "
            "left out, as the end of the loop."
        )
    if len(busy := _busy_ratios(scene)) > 1:
        warnings.append(
            f"The trace has {len(busy)} GPUs, and time counts as busy when any one is. Each alone "
            f"is busy {percent(min(busy))} to {percent(max(busy))} of the time."
        )
    return warnings


def _busy_ratios(scene: Scene) -> list[float]:
    device_of = np.unique([device for device, _ in scene.trace.lanes], return_inverse=True)[1]
    device = device_of[scene.gpu.lane]
    return [
        (scene.gpu[device == number].time & scene.window).total / (scene.window.total or 1)
        for number in np.unique(device)
    ]


def _doubt(scene: Scene, judged: Verdict) -> Verdict | None:
    """An `inconclusive` verdict, where the recording is too flawed to support the one judged."""
    lost, launches = len(scene.lost_launches), len(scene.kernel_launches)
    may_use_gpu = scene.trace.devices or launches or judged.cause == "healthy"
    if scene.trace.cut_short and not scene.has_gpu and may_use_gpu:
        return Verdict(
            "inconclusive",
            "The file ends before any GPU events, which the profiler writes last.",
            "Copy the whole file, or export the trace again to a disk with room for it.",
        )
    if scene.trace.thinned and judged.cause != "healthy":
        return Verdict(
            "inconclusive",
            "Most events were taken out of this file after it was recorded, so its gaps prove "
            f"nothing. At face value the cause is {judged.cause}.",
            "Analyse the trace as the profiler wrote it.",
        )
    if lost > _LOST_FAILURE_SHARE * launches:
        return Verdict(
            "inconclusive",
            f"The host launched {counted(launches, 'kernel')}, and the trace lacks {lost:,} of "
            "them. The recording failed: it does not show an idle GPU.",
            "Profile again with no other profiler attached, such as Nsight, and look for CUPTI "
            "errors in the job's output.",
        )
    ran = scene.has_gpu or scene.host.is_kind(Kind.OP).any()
    if not ran and not scene.host.is_named(names.STEP).any():
        return Verdict(
            "inconclusive",
            "The trace has no tensor ops and no GPU work.",
            "Start the profiler on the thread that runs the model: it misses other threads' ops.",
        )
    if judged.cause == "healthy" and scene.window.total < _SHORTEST_US:
        return Verdict(
            "inconclusive",
            f"The trace covers {took(scene.window.total)}, too little to show that all is well.",
            "Profile a few whole steps.",
        )
    if judged.cause == "healthy" and scene.host_only:
        return Verdict(
            "inconclusive",
            "The job uses a GPU, but only its host was recorded. The host spends its time in ops, "
            "and may be either feeding the GPU or waiting for it.",
            "Profile again with `ProfilerActivity.CUDA`.",
        )
    return None
