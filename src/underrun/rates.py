"""Limits on how often something may happen."""

import time


class Rate:
    """A token bucket."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second, self._burst = per_second, burst
        self._tokens, self._at = burst, time.monotonic()

    @property
    def rested(self) -> bool:
        return self._tokens + (time.monotonic() - self._at) * self._per_second >= self._burst

    def allows(self) -> bool:
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._at) * self._per_second)
        self._at = now
        allowed = self._tokens >= 1
        self._tokens -= allowed
        return allowed


class Rates:
    """A bucket for each asker, kept only until it has filled again."""

    def __init__(self) -> None:
        self._rates: dict[object, Rate] = {}

    def allows(self, who: object, per_second: float, burst: float) -> bool:
        if who not in self._rates:
            self._rates = {other: rate for other, rate in self._rates.items() if not rate.rested}
            self._rates[who] = Rate(per_second, burst)
        return self._rates[who].allows()
