"""Finds the Python objects of a Dataset that forked workers copy as they read them.

Reading an object writes its reference count. That line is too quick for any sample to catch, so it
is looked up in the code. Nothing here runs the job's code.
"""

from __future__ import annotations

from collections.abc import Iterator
from dis import findlinestarts, get_instructions
from types import FunctionType, GetSetDescriptorType
from typing import Any

from torch.utils.data import Dataset

from .stacks import Stack

MANY_ROWS = 10_000
_MAX_DEPTH = 3
_MAX_PARTS = 8
_READERS = ("__getitems__", "__getitem__", "__iter__")


def largest_container(dataset: object) -> tuple[str, int, Stack] | None:
    """The name and length of its longest list, tuple or dict, and the line that reads that."""
    found = max(_containers(dataset, _MAX_DEPTH), key=lambda each: each[0], default=None)
    if found is None or found[0] < MANY_ROWS:
        return None
    count, name, owner = found
    return name, count, next(_lines_that_read(owner, name), ())


def _containers(owner: object, depth: int) -> Iterator[tuple[int, str, type]]:
    """With those of the datasets that it wraps, as a `Subset` or a `ConcatDataset` does."""
    for name, value in _fields(owner).items():
        kind = next((kind for kind in (list, tuple, dict) if issubclass(type(value), kind)), None)
        if kind and type(name) is str:
            yield kind.__len__(value), name, type(owner)
        for part in value[:_MAX_PARTS] if type(value) is list else [value]:
            if depth and Dataset in type(part).__mro__:
                yield from _containers(part, depth - 1)


def _fields(owner: object) -> dict[str, Any]:
    slots = (vars(kind)["__dict__"] for kind in type(owner).__mro__ if "__dict__" in vars(kind))
    slot = next(slots, None)
    return dict.copy(slot.__get__(owner)) if type(slot) is GetSetDescriptorType else {}


def _lines_that_read(owner: type, name: str) -> Iterator[Stack]:
    members = [item for kind in owner.__mro__ for item in vars(kind).items()]
    for key, member in sorted(members, key=lambda item: item[0] not in _READERS):
        if type(member) is FunctionType and key not in ("__init__", "__len__"):
            code, line = member.__code__, 0
            starts = dict(findlinestarts(code))
            for instruction in get_instructions(code) if name in code.co_names else ():
                line = starts.get(instruction.offset) or line
                if instruction.opname == "LOAD_ATTR" and instruction.argval == name:
                    yield ((code.co_filename, line, code.co_name),)
