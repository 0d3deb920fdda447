"""Turn autograd's anomaly detection off."""

from underrun.records.findings import Finding

ADVICE = {
    "debug": "Turn anomaly detection off: remove `torch.autograd.set_detect_anomaly(True)` or "
    "`with torch.autograd.detect_anomaly()`, or in Lightning `Trainer(detect_anomaly=True)`.",
}


def applies(finding: Finding) -> bool:
    return "anomaly_mode" in finding.measurements.get("switches", ())
