"""Keep a dataset in memory that forked workers do not copy."""

from underrun.analysis.phrases import quoted
from underrun.records.findings import Finding

REPLACES = ("release_tensors",)
ADVICE = {
    "memory_growth.workers": "Keep the Dataset's {rows} in one NumPy array, tensor or Arrow "
    "table, rather than as Python objects. An array of `dtype=object` is copied too: store text "
    "as bytes, with an array of offsets.",
}


def blanks(finding: Finding) -> dict[str, object]:
    name = finding.measurements.get("rows_name")
    return {"rows": quoted(name) if name else "rows"}
