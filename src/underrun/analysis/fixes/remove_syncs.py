"""Stop waiting for the GPU in the loop."""

ADVICE = {
    "sync.item": "Take `.item()`, `float()` and printing of GPU tensors out of the loop: "
    "accumulate on the GPU with `total += loss.detach()`, and read the value every few hundred "
    "steps.",
    "sync.condition": "An `if` or `assert` on a GPU tensor reads it back. Use `torch.where` or "
    "check less often.",
    "sync.dynamic_shape": "This op's output size depends on the data, so the host must wait for "
    "it. Replace boolean indexing with `torch.where` or a multiplication by the mask, which keep "
    "shapes fixed.",
    "sync.download": "Keep results on the GPU in place of `.cpu()`, `.numpy()` or `.tolist()`, "
    "and copy them in one batch, with `non_blocking=True` into pinned memory.",
    "sync.synchronize": "Take `torch.cuda.synchronize()` and its like out of the loop. Time with "
    "CUDA events, and order streams with `wait_stream`.",
    "sync": "This op reads a result back. Move it out of the loop, or run it every few hundred "
    "steps.",
}
