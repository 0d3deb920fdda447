"""Checks of the set-up, each with its remedy."""

from typing import Literal

from underrun.records import Record


class Check(Record, frozen=True):
    name: str
    state: Literal["ok", "warning", "failed"]
    finding: str
    remedy: str | None = None
