"""The tables of docs/metrics.md come from the catalogue. Run this file to write them afresh."""

from pathlib import Path

from underrun.metrics.catalogue import CATALOGUE
from underrun.metrics.dcgm import DCGM

MANUAL = Path(__file__).parents[2] / "docs/metrics.md"
MARKER = "<!-- Generated from here on: python tests/metrics/test_manual.py -->\n"


def rows(group):
    for metric in group.metrics:
        labels = ", ".join(f"`{label}`" for label in (*group.labels, metric.by) if label)
        yield f"| `{metric.name}` | {metric.kind} | {labels} | {metric.help} |"


def manual():
    lines = [MANUAL.read_text().partition(MARKER)[0] + MARKER.rstrip()]
    for title, groups in CATALOGUE.items():
        lines += [
            "",
            f"## {title}",
            "",
            "| Metric | Type | Labels | Meaning |",
            "|---|---|---|---|",
        ]
        lines += [row for group in groups for row in rows(group)]
    labels = ", ".join(f"`{label}`" for label in DCGM.labels)
    lines += ["", "## dcgm-exporter's names", "", "Off by default, and for existing dashboards."]
    lines += [f"Their labels are {labels}.", "", "| Metric | Type | Meaning |", "|---|---|---|"]
    lines += [f"| `{metric.name}` | {metric.kind} | {metric.help} |" for metric in DCGM.metrics]
    return "\n".join(lines) + "\n"


def test_the_manual_is_current():
    assert MANUAL.read_text() == manual(), "run `python tests/metrics/test_manual.py`"


if __name__ == "__main__":
    MANUAL.write_text(manual())
