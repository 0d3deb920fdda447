"""Plants faults in real jobs, and counts those that underrun and TraceML name.

    PYTHONPATH=tests python benchmarks/faults/run.py OUT
    PYTHONPATH=tests python benchmarks/faults/run.py OUT --traceml VENV/bin/traceml

Each run ends with a table of all the results in OUT.
"""

import argparse
import json
import re
import shutil
from itertools import groupby
from pathlib import Path

import with_traceml
import with_underrun
from scenarios import SCENARIOS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="keeps each job's evidence and result")
    parser.add_argument("--traceml", type=Path, help="run under this `traceml` program instead")
    parser.add_argument("--only", default="", help="a pattern for the names of the jobs to run")
    options = parser.parse_args()
    out = options.out.resolve()
    for scenario in SCENARIOS:
        if not re.search(options.only, scenario.name):
            continue
        directory = out / ("traceml" if options.traceml else "underrun") / scenario.name
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        if options.traceml:
            result = with_traceml.run(scenario, directory, options.traceml.absolute())
        else:
            result = with_underrun.run(scenario, directory)
        (directory / "result.json").write_text(json.dumps(result, indent=2))
        print(scenario.name, result["said"], "(right)" * result["right"], flush=True)
    print_table(out)


def print_table(out):
    print("\n| Jobs | Tool | Noticed | Cause and rank | With the line | It said |")
    print("|---|---|---|---|---|---|")
    for kind, group in groupby(SCENARIOS, lambda s: s.kind if s.cause else "healthy"):
        names = [scenario.name for scenario in group]
        for tool in ("underrun", "traceml"):
            files = [out / tool / name / "result.json" for name in names]
            if results := [json.loads(file.read_text()) for file in files if file.exists()]:
                keys = ("noticed", "named", "right")
                counts = [f"{sum(r[key] for r in results)}/{len(results)}" for key in keys]
                said = ", ".join(dict.fromkeys(result["said"] for result in results))
                cells = [counts[0], "", ""] if kind == "healthy" else counts
                print(f"| {' | '.join([kind, tool, *cells, said])} |")


if __name__ == "__main__":
    main()
