"""Names a notebook's code as its tracebacks do. Its files are temporary, and mean nothing."""

from __future__ import annotations

import sys


def cell_names() -> dict[str, str]:
    """`Cell In[2]` for the file of each cell that IPython has run."""
    found: object = sys.modules.get("IPython.core.interactiveshell")
    for name in ("InteractiveShell", "_instance", "compile", "_filename_map"):
        found = getattr(found, "__dict__", {}).get(name)
    numbers = found.copy() if type(found) is dict else {}
    return {file: f"Cell In[{number}]" for file, number in numbers.items()}
