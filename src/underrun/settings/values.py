"""Parsers for the values that people type. Each raises `ValueError` with what it expected."""

import contextlib
import ipaddress
import math
import os
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from underrun.errors import UsageError
from underrun.records import Record
from underrun.text import printable

T = TypeVar("T")
MAX_SOCKET_PATH_BYTES = 107
"""The kernel's `sun_path`, less its final NUL."""

_TERM = r"((?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(?:e[+-]?\d{1,2})?)\s*([a-z%]*)\s*"
_SECONDS = {
    name: scale
    for names, scale in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
        ("y year years", 365 * 86400),
    )
    for name in names.split()
}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>.+)\]|(?P<host>[\w.-]*)):)?(?P<port>\d{1,5})", re.ASCII)
_VARIABLE = re.compile(r"\$(?:(?P<dollar>\$)|(?P<name>\w+)|\{(?P<braced>\w+)\}|[{(])", re.ASCII)
_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*[a-zA-Z][\w-]{0,62}\.?", re.ASCII)


class AmbiguousValue(ValueError):
    """A value that is easily misread, where the wrong reading would destroy something."""

    def __init__(self, expected: str, harmless: object, effect: str) -> None:
        super().__init__(expected)
        self.harmless = harmless
        """What a daemon that must start uses in its place."""
        self.effect = effect


class Address(Record, frozen=True):
    """Where to listen or connect. The host is a name or an IP address, without brackets."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_argument(name: str, text: str, parser: Callable[[str], T]) -> T:
    """For a value from the command line or the environment. Raises `UsageError`."""
    try:
        return parser(text)
    except ValueError as expected:
        raise UsageError(printable(f"{name} is '{text}'; expected {expected}.")) from None


def duration(least: str, most_s: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not _seconds(least) <= (seconds := _seconds(text)) <= most_s:
            limits = least if most_s == math.inf else f"{least} and at most {most_s:g}s"
            raise ValueError(f"a duration of at least {limits}, written like 30s, 5m or 1h30m")
        return seconds

    return parse


def max_age(text: str) -> float:
    """Somebody who writes 30 means days, and 6m months, and would lose every capture."""
    seconds = duration(least="1s")(text)
    match = re.fullmatch(_TERM, text.lower(), re.ASCII)
    if match and match[2] in ("", "m") and seconds < 3600:
        unit, word = ("min", "minutes") if match[2] else ("s", "seconds")
        raise AmbiguousValue(
            f"an age that cannot be misread, as this would remove captures after {match[1]} {word}."
            f" Write days or weeks, like 30d or 26w, or {match[1]}{unit} if you do mean that",
            harmless=math.inf,
            effect="nothing is removed by age",
        )
    return seconds


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        number = _quantity(text, {"": 1})
        if not (least <= number <= most and number.is_integer()):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(number)

    return parse


def max_size(text: str) -> int:
    """Somebody who writes 10 means gigabytes, and 50000 megabytes, and would lose every capture."""
    if not (amount := _quantity(text, _BYTES)) >= 1000:
        raise ValueError("a size of at least 1kB, written like 500MB or 10GiB")
    if (count := int(amount)) < 10**7 and not math.isnan(_quantity(text, {"": 1})):
        raise AmbiguousValue(
            f"a size that cannot be misread, as this would keep {count:,} bytes of captures."
            f" Write a unit, like 500MB or 10GiB, or {count}B if you do mean that",
            harmless=2**62,
            effect="nothing is removed by size",
        )
    return count


def ratio(text: str) -> float:
    if not 0 < (number := _quantity(text, {"": 1, "%": 0.01})) <= 1:
        raise ValueError("a share above 0 and at most 1, written like 0.5 or 50%")
    return number


def factor(text: str) -> float:
    if not (number := _quantity(text, {"": 1, "x": 1, "%": 0.01})) > 1:
        raise ValueError("a factor above 1, written like 1.5")
    return number


def switch(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return text.lower() in ("true", "yes", "on", "1")


def address(text: str) -> Address:
    """A bare port is on loopback; `:port` is on every interface, as for other exporters."""
    match = _ADDRESS.fullmatch(text)
    if match and (port := int(match["port"])) <= 65535:
        host = match["ipv6"] or match["host"] or ("0.0.0.0" if ":" in text else "127.0.0.1")
        with contextlib.suppress(ValueError):
            if _HOST_NAME.fullmatch(host) or ipaddress.ip_address(host):
                return Address(host, port)
    raise ValueError('a host and a port up to 65535, written like 127.0.0.1:19400 or "[::1]:19400"')


def url(text: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(text)
        plain = printable(text) == text and " " not in text
        if plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text
    raise ValueError("a URL that begins with http:// or https://")


def name(text: str) -> str:
    if not text or printable(text) != text:
        raise ValueError("a name with no control characters")
    return text


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(" or ".join(choices))
        return text.lower()

    return parse


def path(text: str) -> Path:
    expanded = _VARIABLE.sub(_expand, text)
    if not expanded or printable(expanded) != expanded:
        raise ValueError("a path with no control characters")
    return Path(os.path.expanduser(expanded))


def socket_path(location: str | Path) -> Path:
    if (length := len(os.fsencode(location))) > MAX_SOCKET_PATH_BYTES:
        raise ValueError(
            f"a path of at most {MAX_SOCKET_PATH_BYTES} bytes, the limit for a socket "
            f"(in full, this one has {length} bytes)"
        )
    return Path(location)


def _expand(variable: re.Match[str]) -> str:
    if variable["dollar"]:
        return "$"
    if not (named := variable["name"] or variable["braced"]):
        raise ValueError("variables written like $NAME or ${NAME}, and $$ for a dollar sign")
    if not (value := os.environ.get(named)):  # An empty one would turn $SCRATCH/a into /a.
        raise ValueError(
            f"a path whose variables are set, and {named} is not. "
            "Export it where underrun starts, or write the path in full"
        )
    return value


def _quantity(text: str, units: Mapping[str, float]) -> float:
    """A number with one of the units. Anything else gives NaN, which is in no range."""
    match = re.fullmatch(_TERM, text.strip().lower(), re.ASCII)
    if not match or match[2] not in units:
        return math.nan
    return float(Decimal(match[1]) * Decimal(str(units[match[2]])))  # So that 35% == 0.35.


def _seconds(text: str) -> float:
    terms = re.split(r"(?<=[a-df-z])\s*(?=[0-9])", text)  # After a unit, but not inside 1e3.
    if re.search(r"[0-9]\s*M\b", text):  # To systemd that is months, to others minutes.
        return math.nan
    units = _SECONDS if len(terms) > 1 else _SECONDS | {"": 1}
    return sum(_quantity(term, units) for term in terms)
