"""Compute in 16 bits, on tensor cores."""

ADVICE = {
    "healthy.float32": "Matrix products in float32 are {float32_ratio:.0%} of its work: try "
    "{option}.",
}
TERMS = {
    "option": {
        "trainer": "`TrainingArguments({half}=True)`",
        "lightning no_bfloat16": '`Trainer(precision="16-mixed")`',
        "lightning": '`Trainer(precision="bf16-mixed")`',
        "fabric no_bfloat16": '`Fabric(precision="16-mixed")`',
        "fabric": '`Fabric(precision="bf16-mixed")`',
        "accelerate": '`Accelerator(mixed_precision="{half}")`',
        "deepspeed": "turning on `{half}.enabled` in DeepSpeed's config",
        "no_bfloat16 no_training": "`torch.autocast` with float16",
        "no_bfloat16": "`torch.autocast` with float16, and a `torch.amp.GradScaler`",
        "": "`torch.autocast` with bfloat16",
    },
    "half": {"no_bfloat16": "fp16", "": "bf16"},
}
UNLESS = ("autocast", "half_weights")
