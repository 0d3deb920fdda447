"""The tools that underrun is measured against."""

import subprocess
import sys

PACKAGES = {
    "peers": ("torch==2.13.0", "nvitop-exporter==1.7.2", "traceml-ai==0.5.0", "gpuprof==0.7.1"),
    "hta": ("HolisticTraceAnalysis==0.5.0", "pandas<3"),
}
"""By virtual environment. HTA has its own, since it needs an older pandas."""


class Peers:
    """Virtual environments under one directory, each installed on first use."""

    def __init__(self, directory):
        self._directory = directory.absolute()

    def program(self, name, environment="peers"):
        venv, packages = self._directory / environment, PACKAGES[environment]
        installed = venv / "installed.txt"
        if not installed.exists() or installed.read_text() != " ".join(packages):
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            subprocess.run([venv / "bin/pip", "install", "--quiet", *packages], check=True)
            installed.write_text(" ".join(packages))
        return venv / "bin" / name
