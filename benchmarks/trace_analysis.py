"""CPU time and peak memory of `underrun analyze`, beside Holistic Trace Analysis (HTA).

    python benchmarks/trace_analysis.py SEED_TRACE [--directory DIR] [--skip-large]

The seed, a trace with GPU events, is repeated end to end to make files of 200 MB and 2 GB. HTA is
installed into a virtual environment of its own under the directory, which later runs reuse. Each
figure is of a whole process, imports included. Exits 1 if a target is missed.
"""

import argparse
import gzip
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SMALL_BYTES, LARGE_BYTES = 200 * 10**6, 2 * 10**9
CPU_TARGET, MEMORY_TARGET = 1 / 5, 1 / 4
HTA_PACKAGES = ("HolisticTraceAnalysis==0.5.0", "pandas<3")
HTA_SCRIPT = """
import sys
from hta.trace_analysis import TraceAnalysis
TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False)
"""
# What must differ between repeats: times, the ids that tie events together, and step numbers.
SHIFTED = re.compile(r'("ts": |"(?:correlation|[Ee]xternal id|id|Ev Idx)": |ProfilerStep#)(\d+)')


def enlarge(seed, path, size):
    """Writes the seed's events again and again, later each time, until the file has that size."""
    raw = seed.read_bytes()
    trace = json.loads(gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw)
    events = [event for event in trace.pop("traceEvents") if event.get("cat") != "Trace"]
    timed = [event for event in events if event["ph"] == "X"]
    period = int(max(e["ts"] + e["dur"] for e in timed) - min(e["ts"] for e in timed)) + 1
    steps = len({e["name"] for e in timed if e["name"].startswith("ProfilerStep#")})
    strides = {'"ts": ': period, "ProfilerStep#": steps}
    text = ",\n".join(json.dumps(event) for event in events)
    with path.open("w") as file:
        file.write(json.dumps(trace)[:-1] + (", " if trace else "") + '"traceEvents": [\n' + text)
        repeat = 0

        def shift(match):
            return f"{match[1]}{int(match[2]) + repeat * strides.get(match[1], 10**7)}"

        while file.tell() < size:
            repeat += 1
            file.write(",\n" + SHIFTED.sub(shift, text))
        file.write("\n]}\n")


def prepare(seed, directory, size):
    path = directory / f"{seed.name}-{size}" / "trace.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        # A child inherits its parent's peak memory, so this process must never hold a trace.
        script = f"import runpy, pathlib, sys; runpy.run_path({__file__!r})['enlarge']"
        script += "(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), int(sys.argv[3]))"
        subprocess.run([sys.executable, "-c", script, seed, partial, str(size)], check=True)
        partial.rename(path)
    return path


def hta_python(directory):
    python = directory / "hta" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", directory / "hta"], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *HTA_PACKAGES], check=True)
    return python


def measure(label, command, runs):
    """Prints and returns the medians of CPU seconds and peak MiB, children included."""
    seconds, mebibytes = [], []
    for _ in range(runs):
        with tempfile.TemporaryFile() as errors:
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
            if child.returncode:
                errors.seek(0)
                sys.exit(f"{label} failed:\n{errors.read().decode()}")
        seconds.append(usage.ru_utime + usage.ru_stime)
        mebibytes.append(usage.ru_maxrss / 1024)
    cpu, memory = statistics.median(seconds), statistics.median(mebibytes)
    print(f"{label:<24}{cpu:8.2f} CPU s{memory:8.0f} MiB", flush=True)
    return cpu, memory


def check(label, value, limit):
    print(f"{label:<40}{value:6.3f} (at most {limit:.3g}){'' if value <= limit else '  MISSED'}")
    return value <= limit


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seed", type=Path)
    parser.add_argument("--directory", type=Path, default=Path("build/trace-benchmark"))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--skip-large", action="store_true", help="leave out the 2 GB file")
    options = parser.parse_args()

    def ours(path):
        command = [sys.executable, "-m", "underrun", "analyze", "--json", path]
        return measure(f"underrun, {path.stat().st_size / 1e6:.0f} MB", command, options.runs)

    small = prepare(options.seed, options.directory, SMALL_BYTES)
    hta = [hta_python(options.directory), "-c", HTA_SCRIPT, small.parent]
    hta_cpu, hta_memory = measure(f"HTA, {small.stat().st_size / 1e6:.0f} MB", hta, options.runs)
    cpu, memory = ours(small)
    checks = [
        ("CPU time, over HTA's", cpu / hta_cpu, CPU_TARGET),
        ("Peak memory, over HTA's", memory / hta_memory, MEMORY_TARGET),
    ]
    if not options.skip_large:
        large = prepare(options.seed, options.directory, LARGE_BYTES)
        large_cpu, large_memory = ours(large)
        growth = large.stat().st_size / small.stat().st_size
        checks += [
            ("CPU time, large file over small", large_cpu / cpu, growth),
            ("Peak memory, large file over small", large_memory / memory, growth),
        ]
    met = [check(*row) for row in checks]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
