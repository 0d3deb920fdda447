"""The daemon's settings: `schema` lists the keys, and `load` reads them from a file."""

from collections.abc import Callable
from pathlib import Path

from underrun.settings.files import read_token
from underrun.settings.schema import Settings
from underrun.settings.values import Address

__all__ = ["Address", "Settings", "load", "read_token"]


def load(path: Path | None, warn: Callable[[str], None] | None = None) -> Settings:
    """The settings in a YAML file, or the defaults. Raises `UsageError`.

    With `warn`, an ambiguous value is reported to it, and is not refused.
    """
    if path is None:
        return Settings()
    # Every command imports this package for `paths`, and few of them need YAML.
    from underrun.settings.loader import read_record

    return read_record(path, Settings, warn)
