"""Compiles the double against NVIDIA's own header, once for each version of its source."""

import functools
import hashlib
import importlib.metadata
import subprocess
import tempfile
from pathlib import Path

from nvml_double.layout import CALLS, SOURCE, c_header

CACHE = Path(__file__).with_name("__pycache__")


def library(omit=()):
    assert set(omit) <= set(CALLS), f"the double lacks one of {omit}"
    exports = "{ global: " + "".join(f"{n};" for n in CALLS if n not in omit) + " local: *; };"
    source = c_header() + "\n#line 1\n" + SOURCE
    digest = hashlib.sha256((source + exports).encode() + _header().read_bytes()).hexdigest()
    path = CACHE / f"nvml-{digest[:16]}.so"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            Path(scratch, "nvml.c").write_text(source)
            Path(scratch, "exports").write_text(exports)
            command = [
                "cc", "-shared", "-fPIC", "-O1", "-Wall", f"-I{_header().parent}",
                "-Wl,--version-script=exports", "-o", "nvml.so", "nvml.c",
            ]  # fmt: skip
            subprocess.run(command, cwd=scratch, check=True)
            Path(scratch, "nvml.so").replace(path)
    return path


@functools.cache
def _header():
    files = importlib.metadata.files("nvidia-nvml-dev")
    return next(Path(file.locate()).resolve() for file in files if file.name == "nvml.h")
