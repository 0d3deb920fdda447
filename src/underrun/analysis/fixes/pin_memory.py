"""Copy from pinned memory, without blocking the host."""

from underrun.records.findings import Finding

_PIN = (
    "Set `pin_memory=True` on the DataLoader, or pin the tensor, and copy with `.to(device, "
    "non_blocking=True)`. Send small types like uint8; convert on the GPU."
)
ADVICE = {
    "copy.upload": _PIN,
    "copy.pageable": f"Pageable memory copies slowly and blocks the host. {_PIN}",
    "copy.staging": "Let the DataLoader pin (`pin_memory=True`), and copy with "
    "`non_blocking=True`.",
    "input.no_workers": "Set `pin_memory=True` in the DataLoader.",
}


def applies(finding: Finding) -> bool:
    return bool(finding.measurements.get("should_pin", True))
