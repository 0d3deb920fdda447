"""Runs real jobs as found and as fixed, and counts the faults that underrun and TraceML name.

    PYTHONPATH=tests python benchmarks/faults/run.py OUT
    PYTHONPATH=tests python benchmarks/faults/run.py OUT --traceml VENV/bin/traceml

It judges the underrun that this Python imports. To judge another checkout's, use that checkout's
Python and tests. A run that has a result in OUT is skipped, so the command resumes. It ends with
a table of the results in OUT.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import planted
import reported
import score
import with_traceml
import with_underrun
from priority import on_own_cores
from watch import JobFailed

import underrun

GROUPS = {"old": (planted.SCENARIOS, planted.OTHER_HEALTHY), "new": (reported.SCENARIOS, ())}
TOOLS = ("underrun", "traceml")


def parse():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("out", type=Path, help="keeps each run's evidence and result")
    add("--traceml", type=Path, help="run under this `traceml` program instead")
    add("--group", choices=GROUPS, help="only the old jobs, or those from public reports")
    add("--only", default="", help="a pattern for the names of the jobs")
    add("--faults-only", action="store_true", help="run no fixed forms: no twins and no gains")
    add("--again", action="store_true", help="repeat runs that have a result")
    add("--no-run", action="store_true", help="only print the tables")
    add("--each", action="store_true", help="also print each job's name, label and verdict")
    add("--lanes", type=int, default=2, help="most jobs at once, each on its own core")
    options = parser.parse_args()
    options.out = options.out.resolve()
    return options


def main():
    options = parse()
    groups = select(options.group, options.only)
    if not any(any(group) for group in groups.values()):
        sys.exit(f"No job's name matches {options.only!r}.")
    failures = 0 if options.no_run else run_all(groups, options)
    found = {tool: read_results(options.out / tool) for tool in TOOLS}
    tools = {tool: results for tool, results in found.items() if results}
    if options.each:
        score.print_each(groups, tools)
    score.print_totals(groups, tools)
    if failures:
        sys.exit(f"{failures} runs failed and are not counted. The same command tries them again.")


def select(only_group, pattern):
    """The scenarios and the healthy runs of each group."""
    groups = {}
    for group, (scenarios, others) in GROUPS.items():
        if only_group in (None, group):
            chosen = [s for s in scenarios if re.search(pattern, s.found.name)]
            healthy = [s.fixed for s in chosen] + [r for r in others if re.search(pattern, r.name)]
            groups[group] = chosen, list(dict.fromkeys(healthy))
    return groups


def run_all(groups, options):
    """Returns how many failed."""
    if options.traceml:
        program = options.traceml.absolute()
        folder, tool = options.out / "traceml", partial(with_traceml.run, program)
    else:
        folder, tool = options.out / "underrun", with_underrun.run
        claim(options.out)
    runs = []
    for scenarios, healthy in groups.values():
        for scenario in scenarios:  # Each beside its fixed form, as a machine's speed drifts.
            runs += [scenario.found] if options.faults_only else [scenario.found, scenario.fixed]
        runs += [] if options.faults_only else healthy
    runs = list(dict.fromkeys(runs))
    runs = [r for r in runs if options.again or not (folder / r.name / "result.json").exists()]
    failures, errors = 0, on_own_cores(partial(run_one, tool, folder), runs, options.lanes)
    for number, error in enumerate(errors, 1):
        failures += bool(error)
        print(f"{number}/{len(runs)}", error or "", flush=True)
    return failures


def claim(out):
    """A resumed run must not mix the verdicts of two checkouts."""
    out.mkdir(parents=True, exist_ok=True)
    note, source = out / "checkout.txt", str(Path(underrun.__file__).parent)
    if note.exists() and note.read_text() != source:
        sys.exit(f"{out} has results of {note.read_text()}. Name another folder for {source}.")
    note.write_text(source)
    print("Judging", source, flush=True)


def run_one(tool, folder, form):
    """Returns what went wrong, if anything did."""
    directory = folder / form.name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            result = tool(form, directory, Path(scratch))
    except JobFailed as error:
        return f"{error}: see {directory / 'log'}"
    (directory / "result.part").write_text(json.dumps(result))
    (directory / "result.part").rename(directory / "result.json")
    return None


def read_results(folder):
    return {path.parent.name: json.loads(path.read_text()) for path in folder.glob("*/result.json")}


if __name__ == "__main__":
    main()
