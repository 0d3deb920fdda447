"""Have the GPU's cooling or power looked at."""

from underrun.records.findings import Finding

_BY_REASON = {
    "thermal": "Have the node's cooling checked, or move the job to another GPU.",
    "hardware": "Have the node's power supply and cooling checked.",
    "power": "Compare the power limit with its default: `nvidia-smi -q -d POWER`.",
}
ADVICE = {"slow_clocks": "{checks}"}


def blanks(finding: Finding) -> dict[str, str]:
    return {"checks": " ".join(map(_BY_REASON.__getitem__, finding.measurements["slowed_ratios"]))}
