"""Checks of the set-up, each with its remedy."""

from typing import Literal

from underrun.records import Record

State = Literal["ok", "warning", "failed"]


class Check(Record, frozen=True):
    name: str
    state: State
    finding: str
    remedy: str | None = None
