"""The GPU looks idle, but the trace cannot be right about that, or cannot say why."""

from underrun.analysis.causes.base import Charge, Explanation
from underrun.analysis.intervals import Intervals, following
from underrun.analysis.scene import Scene
from underrun.analysis.wording import sentences
from underrun.text import counted

SIGN = r"^(Activity Buffer Request|Buffer Flush)$"


def claim(scene: Scene, unclaimed: Intervals) -> Intervals:
    if not scene.has_gpu:
        return Intervals.of()
    if not len(scene.trace.host):
        return scene.pauses
    lost = scene.lost_launches.start
    after_lost = Intervals.of(lost, following(scene.gpu.start, lost, scene.end))
    profiler = scene.trace.host.named(SIGN).time
    return (after_lost - scene.pauses) | scene.unseen_work | profiler


def explain(scene: Scene, charge: Charge) -> Explanation:
    if not len(scene.trace.host):
        return Explanation(
            f"{charge.waited} in long gaps, and the trace has no host events to say why.",
            "Profile again with both `ProfilerActivity.CPU` and `ProfilerActivity.CUDA`.",
        )
    if (scene.trace.host.named(SIGN).time & charge.time).total > charge.time.total / 2:
        return Explanation(
            f"{charge.waited} for the profiler itself.",
            "Profile more steps, after a warmup step of `torch.profiler.schedule`.",
        )
    lost = len(scene.lost_launches)
    return Explanation(
        sentences(
            f"For {charge.share} the trace shows an idle GPU that had work queued or a host "
            "waiting for it, so the GPU was running something that the trace lacks.",
            f"The kernels of {counted(lost, 'launch')} are missing." if lost else None,
        ),
        "Check with `nvidia-smi` whether another process shares this GPU. If none does, profile "
        "again with fewer steps after a warmup step, and use the file as the profiler wrote it.",
    )
