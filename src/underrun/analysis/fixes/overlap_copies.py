"""Copy on a second stream, beside compute."""

ADVICE = {
    "copy.pinned": "The memory is pinned already. Copy the next batch on a second CUDA stream, "
    "with `non_blocking=True`, while this one computes, or keep the data on the GPU.",
    "copy.between_gpus": "Run copies between devices on their own stream, beside compute, and "
    "check with `nvidia-smi topo -m` that the GPUs have a direct link.",
}
