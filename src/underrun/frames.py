"""Tells the user's code from a library's. The agent shares this, so it imports nothing of ours."""

import re
import sys

_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python\d|/torchinductor_|^<(?!string>|stdin>|ipython)"
    r"|^(torch|underrun)/|/torch/(_|(amp|autograd|cuda|distributed|nn|optim|profiler|utils)/)"
    r"|(^|/)_underrun/|/bin/[^/.]+$"
)
NO_FILE = "<string>"
"""A `python -c` job's code, but also a dataclass's `__init__`. So any real file comes first."""
_STANDARD_LIBRARY = getattr(sys, "stdlib_module_names", ())


def is_library(file: str) -> bool:
    """So is generated code, and a package's command. A trace names a file from its package on."""
    path = file.replace("\\", "/")
    return bool(_LIBRARY.search(path)) or re.split(r"[/.]", path)[0] in _STANDARD_LIBRARY
