"""Lists of daemons, in Slurm's notation: `gpu[01-04,07],login1:19500`."""

import contextlib
import itertools
import math
import re

from underrun.settings import values

MAX_HOSTS = 20_000
_EXPECTED = "hosts, written like gpu[01-04,07],10.0.0.5:19400 or https://gpu9"
_RANGES = re.compile(r"\[([0-9,-]*)\]")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_HOST = re.compile(r"(?:(?P<scheme>https?)://)?(?P<host>\[.+\]|[^:/]+)(?P<port>:[0-9]+)?/?")


def expand(text: str) -> tuple[str, ...]:
    """Raises `ValueError` with what it expected, like the parsers in `values`."""
    hosts = expand_ranges(text)
    for host in hosts or [""]:
        url(host, "http", 1)
    return tuple(dict.fromkeys(hosts))


def expand_ranges(text: str) -> list[str]:
    """`a[1-2],b` is a1, a2 and b, whatever those name. Raises `ValueError`."""
    names: list[str] = []
    if _ENTRY.sub("", text).replace(",", "").strip():
        raise ValueError(_EXPECTED)
    for entry in _ENTRY.findall(text):
        pieces = _RANGES.split(entry)
        ranges = [list(map(_range, piece.split(","))) for piece in pieces[1::2]]
        count = math.prod(sum(len(numbers) for numbers, _ in group) for group in ranges)
        if len(names) + count > MAX_HOSTS:
            raise ValueError(f"at most {MAX_HOSTS:,} hosts")
        choices = ([f"{n:0{width}}" for some, width in group for n in some] for group in ranges)
        for choice in itertools.product(*choices):
            pieces[1::2] = choice
            names.append("".join(pieces))
    return names


def url(host: str, scheme: str, port: int) -> str:
    """Of one host, with the `scheme` and the `port` unless it has its own."""
    if match := _HOST.fullmatch(host):
        with contextlib.suppress(ValueError):
            address = values.address(match["host"] + (match["port"] or f":{port}"))
            return f"{match['scheme'] or scheme}://{address}"
    raise ValueError(_EXPECTED)


def _range(text: str) -> tuple[range, int]:
    """The numbers, and the digits that each is padded to."""
    match = _RANGE.fullmatch(text)
    if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise ValueError(_EXPECTED)
    return numbers, len(match[1])
