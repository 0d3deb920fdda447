"""The geometry of the history's charts. A height is a ratio, and points are percentages."""

from collections.abc import Iterator
from typing import NamedTuple

from underrun import text
from underrun.records.history import Chart, History

# One long stall must not flatten the rest: the scale ends at this many times the window's step.
_TALLEST_STEPS = 4
_TICKS = 4


class Column(NamedTuple):
    height: float
    parts_us: dict[str, float]
    evaluating: bool
    title: str


class StepChart(NamedTuple):
    top_us: float
    clipped: bool
    columns: list[Column]
    parts: list[str]


class Line(NamedTuple):
    label: str
    latest: str
    top: str
    points: str


def steps(history: History, chart: Chart) -> StepChart:
    by_column = [
        {name: us for name, us in zip(chart.step_us, values, strict=False) if us}
        for values in zip(*chart.step_us.values(), strict=False)
    ]
    totals = [sum(parts.values()) for parts in by_column]
    tallest_us = max(totals, default=0)
    top_us = min(tallest_us, _TALLEST_STEPS * history.step_us) or 1
    columns = []
    for index, (parts, total) in enumerate(zip(by_column, totals, strict=True)):
        ago = text.duration(chart.span_s * (1 - (index + 0.5) / len(totals)))
        each = ", ".join(f"{name} {text.duration(us / 1e6)}" for name, us in parts.items())
        evaluating = any(chart.evaluating[index : index + 1])
        title = f"{ago} before: {each or 'no step ended'}"
        columns.append(Column(min(total / top_us, 1), parts, evaluating, title))
    drawn = [n for n in chart.step_us if any(c.get(n, 0) > top_us / 100 for c in by_column)]
    return StepChart(top_us, tallest_us > top_us, columns, drawn)


def lines(chart: Chart) -> Iterator[Line]:
    """Each from zero, so that a wobble does not look like growth."""
    for label, series, say, least_top in (
        ("GPU utilization", chart.gpu_utilization_ratio, "{:.0%}".format, 1),
        ("GPU memory", chart.gpu_memory_bytes, text.size, 0),
        ("Host memory", chart.host_memory_bytes, text.size, 0),
        ("CPU cores", chart.cpu_cores, "{:.1f}".format, 1),
    ):
        known = {100 * (i + 0.5) / len(series): v for i, v in enumerate(series) if v is not None}
        if len(known) > 1:
            top = max(least_top, *known.values()) or 1
            points = " ".join(f"{x:.1f},{100 * (1 - v / top):.0f}" for x, v in known.items())
            yield Line(label, say(known[max(known)]), say(top), points)


def ticks(chart: Chart) -> list[str]:
    before = (chart.span_s * (1 - tick / _TICKS) for tick in range(_TICKS))
    return [*(f"\N{MINUS SIGN}{text.duration(seconds)}" for seconds in before), "trigger"]
