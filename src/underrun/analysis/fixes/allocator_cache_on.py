"""Turn the cache of torch's allocator back on."""

from underrun.records.findings import Finding

ADVICE = {
    "debug": "Unset `PYTORCH_NO_CUDA_MEMORY_CACHING`. If it is not set, look for "
    "`torch.cuda.empty_cache()` inside the model.",
}


def applies(finding: Finding) -> bool:
    return "no_allocator_cache" in finding.measurements.get("switches", ())
