"""Runs other projects' tests alone, with an idle agent, and captured at random moments."""

import json
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import show, sound_daemon, start
from outside import suites
from outside.orderer import Orderer

MIN_PASSED, MIN_PASSED_SHORT = 2000, 100
COMPARED = ("outcome", "output", "warnings", "weights", "generators")
RERUNS = 4
TIMEOUT_S = 1200


def prepare(short):
    suites.install(short)


def run(short, seed):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with ThreadPoolExecutor(2) as pool:
        counts = pool.map(lambda suite: compare(suite, short, seed), suites.chosen(short))
        total = sum(counts, Counter())
    show("in all", dict(total))
    assert not total["changed"], "the agent changed a program"
    assert total["passed alike"] >= (MIN_PASSED_SHORT if short else MIN_PASSED)
    assert total["traced"], "no test was ever traced"


def compare(suite, short, seed):
    with (
        sound_daemon() as daemon,
        Orderer(daemon.directory / "orderer.sock", random.Random(seed)) as orderer,
    ):
        runner = Runner(daemon, orderer, suite, short)
        alone, idle, captured = map(runner.run, ("alone", "idle", "captured"))
        found = {**differences(alone, idle), **differences(alone, captured)}
        unsteady = find_unsteady(runner, alone, set(found))
        orderer.shutdown()
    assert not orderer.failures, orderer.failures
    changed = {key: found[key] for key in found.keys() - unsteady}
    for (test, field), (expected, got) in sorted(changed.items())[:10]:
        show(f"{suite.name} {test}", f"{field} {str(expected)[:600]} became {str(got)[:600]}")
    differing = {test for test, _ in found}
    passed = {test for test, seen in alone.items() if seen["outcome"] == ["passed"] * 3}
    counts = Counter(traces=orderer.traces)
    counts["tests"] = len(alone) - 1
    counts["passed alike"] = len(passed - differing)
    counts["traced"] = sum(seen.get("traced", False) for seen in captured.values())
    counts["unsteady alone"] = len(differing - {test for test, _ in changed})
    counts["changed"] = len({test for test, _ in changed})
    show(f"{suite.name} {suite.version}", dict(counts))
    return counts


def find_unsteady(runner, alone, suspects):
    """What differs between two runs without the agent says nothing of the agent."""
    unsteady = set(differences(alone, runner.run("alone"))) if suspects else set()
    if tests := {test for test, _ in suspects - unsteady} - {"exit"}:
        first, *others = (runner.run("alone", only=tests) for _ in range(RERUNS))
        unsteady.update(key for other in others for key in differences(first, other))
    return unsteady


def differences(expected, got):
    """By test and field."""
    pairs = {
        (test, field): (expected.get(test, {}).get(field), got.get(test, {}).get(field))
        for test in expected.keys() | got.keys()
        for field in COMPARED
    }
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


class Runner:
    def __init__(self, daemon, orderer, suite, short):
        self._daemon, self._orderer, self._suite, self._short = daemon, orderer, suite, short

    def run(self, mode, only=None):
        """What was seen of each test, and of pytest's own exit."""
        suite, file = self._suite, self._daemon.directory / "seen.jsonl"
        file.write_text("")
        paths = [suite.directory / suite.source, Path(suites.__file__).parent]
        if mode != "alone":
            paths.insert(0, f"{self._daemon.socket}.d")
        env = {
            "PYTHONPATH": ":".join(map(str, paths)),
            "UNDERRUN_SOCKET": self._orderer.server_address if mode == "captured" else None,
            "PYTHONHASHSEED": "0",
            "OBSERVER_FILE": file,
            "OBSERVER_ONLY": only and json.dumps(sorted(only)),
            "HF_HUB_OFFLINE": "1",
            "CI": None,
            "MALLOC_MMAP_THRESHOLD_": "65536",
        }
        pytest = (
            *("env", "-C", suite.directory, suites.PYTHON, "-m", "pytest", "-p", "observer"),
            *("-c", "/dev/null", "--rootdir=.", "-p", "no:cacheprovider", "-q", "--tb=short"),
            *("-k", suite.short if self._short else suite.select, *suite.tests.split()),
        )
        job = start(self._daemon, *pytest, env=env)
        try:
            job.process.wait(TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"{suite.name} hangs when {mode}: {job.output[-999:]}") from None
        records = [json.loads(line) for line in file.read_text().splitlines()]
        assert records, f"{suite.name} ran no test when {mode}: {job.output[-3000:]}"
        if job.process.returncode < 0:
            print(job.output[-3000:], file=sys.stderr)
        return {"exit": {"outcome": job.process.returncode}} | {r["test"]: r for r in records}
