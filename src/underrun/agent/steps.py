"""Chooses which of the job's step sources counts. It knows them by id, and keeps none alive."""

from __future__ import annotations

EXPLICIT = 0
"""The id of `underrun.step`, which no object has. Once it is used, nothing else counts."""
MAX_SOURCES = 10_000


class StepSources:
    def __init__(self) -> None:
        self._counted: int | None = None
        self._uncounted: set[int] = set()

    def counts(self, source: int) -> bool:
        """One optimizer counts: the first, until another steps twice without it."""
        if source == self._counted and not self._uncounted:
            return True
        if source != self._counted and source != EXPLICIT and self._counted is not None:
            if self._counted == EXPLICIT:
                return False
            if source not in self._uncounted and len(self._uncounted) < MAX_SOURCES:
                self._uncounted.add(source)
                return False
        self._counted = source
        self._uncounted.clear()
        return True
