"""Keeps captures on the disk: one directory each, with an index that can be rebuilt."""

from underrun.store.disk import Writer
from underrun.store.store import Store

__all__ = ["Store", "Writer"]
