"""Checks of the set-up, each with its remedy."""

from typing import Literal

from underrun.records import Record

State = Literal["ok", "warning", "failed"]


class Check(Record, frozen=True):
    """What one check found, and what to do about it."""

    name: str
    state: State
    finding: str
    remedy: str | None = None
