"""How a metric is stated, and how it is written in the Prometheus text format.

prometheus-client sorts and escapes the labels of every series anew, which alone takes more than
a scrape's budget. Here each subject's labels are written once.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

from underrun.records.snapshot import Snapshot

T = TypeVar("T")


class Histogram(NamedTuple):
    bounds: tuple[float, ...]
    counts: tuple[int, ...]
    """Per bucket, then the overflow. Not cumulative."""
    sum: float


@dataclass(frozen=True)
class Metric(Generic[T]):
    name: str
    read: Callable[[T], float | Mapping[Any, float] | Histogram | None]
    """Gives `None` for unknown, and with `by` a mapping from that label's values."""
    help: str
    by: str | None = None
    type: str | None = None
    """Where the name does not tell it."""

    @property
    def kind(self) -> str:
        return self.type or ("counter" if self.name.endswith("_total") else "gauge")

    def series(self, subjects: Iterable[tuple[str, T]]) -> Iterator[str]:
        for labels, subject in subjects:
            value = self.read(subject)
            if isinstance(value, (int, float)):
                yield _line(self.name, labels, value)
            elif isinstance(value, Histogram):
                yield from self._buckets(labels, value)
            elif value and self.by:
                shared = labels and f"{labels},"
                for key, number in value.items():
                    yield _line(self.name, shared + _label(self.by, key), number)

    def _buckets(self, labels: str, histogram: Histogram) -> Iterator[str]:
        bounds = (*histogram.bounds, "+Inf")
        for bound, count in zip(bounds, accumulate(histogram.counts), strict=True):
            yield _line(f"{self.name}_bucket", f'{labels},le="{bound}"', count)
        yield _line(f"{self.name}_count", labels, sum(histogram.counts))
        yield _line(f"{self.name}_sum", labels, histogram.sum)


@dataclass(frozen=True)
class Group(Generic[T]):
    """Metrics of one kind of subject, such as a GPU, which share its labels."""

    labels: tuple[str, ...]
    subjects: Callable[[Snapshot], Iterable[tuple[tuple[object, ...], T]]]
    """Gives each subject with the values of its labels."""
    metrics: tuple[Metric[T], ...]

    def lines(self, snapshot: Snapshot) -> Iterator[str]:
        # Of subjects with the same labels one is kept: Prometheus refuses a repeated series.
        subjects = {self._labels(values): subject for values, subject in self.subjects(snapshot)}
        for metric in self.metrics:
            if series := "".join(metric.series(subjects.items())):
                yield f"# HELP {metric.name} {metric.help}\n# TYPE {metric.name} {metric.kind}\n"
                yield series

    def _labels(self, values: tuple[object, ...]) -> str:
        pairs = zip(self.labels, values, strict=True)
        return ",".join(_label(name, value) for name, value in pairs if value is not None)


def info(name: str, help: str) -> Metric[Any]:
    """A series that is always 1 and says all in its labels."""
    return Metric(name, lambda _: 1, help)


def _label(name: str, value: object) -> str:
    text = str(value).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{text}"'


def _line(name: str, labels: str, value: float) -> str:
    number = +value  # Makes a bool an int.
    return f"{name}{{{labels}}} {number}\n" if labels else f"{name} {number}\n"
