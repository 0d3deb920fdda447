"""Compute in 16 bits, on tensor cores."""

ADVICE = {
    "healthy.float32": "Matrix products in float32 are {float32_ratio:.0%} of its work: try "
    "`torch.autocast` with bfloat16.",
}
