"""Let float32 matrix products use tensor cores."""

ADVICE = {"healthy.float32": "To keep float32 and still use tensor cores, {option}."}
TERMS = {
    "option": {
        "trainer": "set `TrainingArguments(tf32=True)`",
        "": 'call `torch.set_float32_matmul_precision("high")`',
    }
}
UNLESS = ("tf32", "no_tf32")
