"""Let launches return before their kernels end."""

from underrun.records.findings import Finding

ADVICE = {
    "debug": "Unset `CUDA_LAUNCH_BLOCKING` (on ROCm, `HIP_LAUNCH_BLOCKING`). Look in the job's "
    "script, and for `os.environ` in the code that it imports.",
}


def applies(finding: Finding) -> bool:
    return "launch_blocking" in finding.measurements.get("switches", ())
