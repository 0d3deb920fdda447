"""How much of a process's last hour went to evaluation, and how busy its GPUs were then."""

from collections import deque

SPAN_S = 3600.0


class Passes:
    def __init__(self) -> None:
        self.seconds = self.busy_s = 0.0
        self.span_s = 0.0
        """The time that those are a part of."""
        self._pieces: deque[tuple[float, float, float]] = deque()

    def add(self, age_s: float, seconds: float, utilization: float) -> None:
        """`age_s` is the time since the process's first step."""
        self._pieces.append((age_s, seconds, seconds * utilization))
        self.seconds += seconds
        self.busy_s += seconds * utilization

    def advance(self, age_s: float) -> None:
        self.span_s = min(age_s, SPAN_S)
        while self._pieces and self._pieces[0][0] < age_s - SPAN_S:
            _, seconds, busy_s = self._pieces.popleft()
            self.seconds -= seconds
            self.busy_s -= busy_s
