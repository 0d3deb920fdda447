"""Fuse small kernels."""

from underrun.records.facts import JobFacts
from underrun.records.findings import Finding

_FUSE = "Fuse small kernels with {compiler}."
ADVICE = {
    "launch.queued": _FUSE,
    "launch.eager": _FUSE,
    "healthy.unfused": "Most of its work is not matrix products: {compiler} may fuse those "
    "kernels.",
}
TERMS = {
    "compiler": {
        "trainer": "`TrainingArguments(torch_compile=True)`",
        "accelerate": '`Accelerator(dynamo_backend="inductor")`',
        "lightning": "`torch.compile`",
        "deepspeed": "`DeepSpeedEngine.compile()`",
        "": "`torch.compile`",
    }
}
UNLESS = ("compiled",)


def applies(finding: Finding, facts: JobFacts) -> bool:
    """To eager launches only in place of `cuda_graphs`, which compiles too."""
    return finding.variant != "eager" or "deepspeed" in (facts.frameworks or ())
