"""Users' names."""

import functools
import pwd
import re

from underrun.text import printable


@functools.lru_cache(maxsize=4096)
def user_name(uid: int) -> str:
    """May block on a directory service."""
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except (KeyError, OverflowError):
        return f"uid{uid}"


def user_tag(uid: int) -> str:
    """A form of the name that is safe to type into a shell, and that no other user has."""
    name = user_name(uid)
    return name if re.fullmatch(r"[A-Za-z_][\w.@-]{0,31}", name, re.ASCII) else f"uid{uid}"
