"""What every cause is given, and what it gives back."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from underrun.analysis.intervals import Intervals
from underrun.analysis.scene import Scene
from underrun.analysis.wording import percent, quoted, took
from underrun.text import counted


@dataclass(frozen=True)
class Charge:
    """The time that the account charged to one cause."""

    time: Intervals
    window_us: float
    steps: float
    """How many steps' worth it is, or 0."""
    on_gpu: bool
    place: str | None
    location: str | None

    @property
    def share(self) -> str:
        """`39% of the time (69 ms a step)`."""
        amount = took(self.time.total / (self.steps or 1))
        each = " a step" if self.steps else ""
        return f"{percent(self.time.total / self.window_us)} of the time ({amount}{each})"

    @property
    def waited(self) -> str:
        """`The GPU waited 39% of the time (69 ms a step)`."""
        return f"The {'GPU' if self.on_gpu else 'training thread'} waited {self.share}"

    @property
    def where(self) -> str | None:
        if self.location:
            return f"Most of it is under {self.location}."
        return f"Most of it is in {quoted(self.place)}." if self.place else None

    def rate(self, count: int, noun: str) -> str:
        """`12 kernels a step`, or the total where that reads better."""
        if self.steps and count >= round(self.steps):
            return f"{counted(round(count / self.steps), noun)} a step"
        return counted(count, noun)


class Explanation(NamedTuple):
    summary: str
    advice: str
    place: str | None = None
    """Where the cause knows better than `Charge.place`."""


class CauseModule(Protocol):
    SIGN: str
    """A pattern for the names of the host events that show this cause."""

    def claim(self, scene: Scene, unclaimed: Intervals) -> Intervals:
        """The time that this cause explains. It gets the part that is still `unclaimed`."""

    def explain(self, scene: Scene, charge: Charge) -> Explanation: ...
