"""The host is compiling."""

from underrun.analysis.causes.base import Charge, Explanation
from underrun.analysis.intervals import Intervals
from underrun.analysis.scene import Scene
from underrun.analysis.wording import sentences, took
from underrun.text import counted

SIGN = (
    r"^underrun::compile$|^dynamo$|^entire_(frame|backward)_compile$|\(dynamo_timed\)$"
    r"|_dynamo/convert_frame\.py\(\d+\): _compile$|_inductor/compile_fx\.py\(\d+\): compile_fx"
    r"|triton/compiler/compiler\.py\(\d+\): compile$|cpp_extension\.py\(\d+\): _jit_compile$"
)


def claim(scene: Scene, unclaimed: Intervals) -> Intervals:
    return scene.host.named(SIGN).time


def explain(scene: Scene, charge: Charge) -> Explanation:
    runs = claim(scene, charge.time)
    summary = sentences(
        f"{charge.waited} for the compiler: {counted(len(runs), 'compilation')}, "
        f"the longest {took(runs.lengths.max())}.",
        charge.location and charge.where,
    )
    fix = (
        "run with `TORCH_LOGS=recompiles` to see which guard fails. If shapes vary, pad them to a "
        "few sizes or pass `dynamic=True` to `torch.compile`; pass changing numbers as tensors."
    )
    if len(runs) > 1 and charge.steps > 1:
        return Explanation(summary, f"The job keeps recompiling: {fix}")
    return Explanation(
        summary,
        "If this is the job's start, profile later steps, and keep `TORCHINDUCTOR_CACHE_DIR` "
        f"between runs. If it comes back, {fix}",
    )
