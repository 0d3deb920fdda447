"""Work on whole tensors, not on one element at a time."""

ADVICE = {
    "host.elements": "Replace the loop with ops on whole tensors: a comparison, a mask, "
    "`torch.where` or indexing by a tensor. If it must stay, loop over `.tolist()`.",
}
