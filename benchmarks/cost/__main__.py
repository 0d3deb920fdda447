"""What underrun costs, each figure beside its peer and its target. Exits 1 if one is missed.

PYTHONPATH=tests python benchmarks/cost [PART...] [--peers VENV]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import agent_cost
import daemon_cost

PEERS = ("torch==2.13.0", "nvitop-exporter==1.7.2", "traceml-ai==0.5.0", "gpuprof==0.7.1")
PARTS = {
    "idle": daemon_cost.beside_nvitop,
    "scrape": daemon_cost.scrapes_during_captures,
    "scale": daemon_cost.at_scale,
    "step": agent_cost.per_step,
    "pause": agent_cost.pause,
    "latency": agent_cost.latency,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
parser.add_argument("--peers", type=Path, default=Path(".venvs/peers"), help="made if missing")
options = parser.parse_args()
peers = options.peers.absolute() / "bin"
if not (peers / "traceml").exists():
    subprocess.run([sys.executable, "-m", "venv", options.peers], check=True)
    subprocess.run([peers / "pip", "install", "--quiet", *PEERS], check=True)

missed = False
for part in options.parts or PARTS:
    with tempfile.TemporaryDirectory() as scratch:
        for figure, met in PARTS[part](Path(scratch), peers):
            print(f"{'ok    ' if met else 'MISSED'} {figure}", flush=True)
            missed |= not met
sys.exit(missed)
