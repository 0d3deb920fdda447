"""Exchange less between ranks, or do so beside compute."""

ADVICE = {
    "communication.sharding": "Prefetch the next layer's parameters "
    "(`set_modules_to_forward_prefetch`, or FSDP1's `forward_prefetch`), communicate in bfloat16, "
    "and shard only within a node (a 2-D mesh, or FSDP1's `HYBRID_SHARD`).",
    "communication.exchange": "Balance the work between ranks, and split it into more "
    "micro-batches so that exchanges run beside compute.",
    "communication.gradients": "Communicate less for each sample: use a larger batch, or "
    "accumulate gradients under `no_sync()`. With DistributedDataParallel, also compress "
    "gradients (`bf16_compress_hook`) and tune `bucket_cap_mb`.",
    "communication.no_backward": "Spread the model over fewer GPUs, within one node, or use a "
    "larger batch. Where the next work does not need the result, issue the collective with "
    "`async_op=True`.",
}
