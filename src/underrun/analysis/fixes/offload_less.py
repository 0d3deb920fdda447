"""Wait less for an optimizer that steps on the CPU."""

from underrun.analysis.fixes.fused_optimizer import is_offloaded
from underrun.records.facts import JobFacts
from underrun.records.findings import Finding

ADVICE = dict.fromkeys(
    ("host", "sync", "launch"),
    "The {optimizer} optimizer steps on the CPU, which holds {optimizer_ratio:.0%} of this time. "
    "If its state fits on the GPUs, {keep}. If not, step less often: {accumulate}.",
)
TERMS = {
    "keep": {
        "deepspeed": "take `zero_optimization.offload_optimizer` out of DeepSpeed's config",
        "": "keep it there",
    },
    "accumulate": {
        "trainer": "raise `gradient_accumulation_steps` in `TrainingArguments`",
        "lightning": "raise `accumulate_grad_batches` in `Trainer`",
        "accelerate": "raise `gradient_accumulation_steps` in `Accelerator`",
        "deepspeed": "raise `gradient_accumulation_steps` in DeepSpeed's config",
        "": "accumulate gradients over more batches",
    },
}
UNLESS = ("no_training", "no_gpu")
REPLACES = ("keep_on_gpu", "move_host_work", "remove_syncs")


def applies(finding: Finding, facts: JobFacts) -> bool:
    return "optimizer" in finding.measurements and is_offloaded(finding, facts)
