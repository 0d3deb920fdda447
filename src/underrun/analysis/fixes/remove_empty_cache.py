"""Let torch's allocator keep its memory."""

ADVICE = {
    "warmup.allocator": "The allocator goes to the driver in step after step. Take "
    "`torch.cuda.empty_cache()` out of the loop. If shapes vary or memory is nearly full, set "
    "`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.",
}
