"""Let float32 matrix products use tensor cores."""

ADVICE = {
    "healthy.float32": 'To keep float32, call `torch.set_float32_matmul_precision("high")`.',
}
