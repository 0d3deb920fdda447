"""Plain, frozen records that the parts share. Units are in field names; `None` is unknown."""

import msgspec


class Record(msgspec.Struct, frozen=True):
    """The base of every record."""
