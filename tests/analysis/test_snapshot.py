"""The results of every recorded trace and capture stay as they are, unless changed on purpose.

After such a change, run with `--update-golden` and read the difference.
"""

import json
from pathlib import Path

import msgspec
import pytest

from underrun.analysis import analyze
from underrun.analysis.capture import analyze_capture
from underrun.records.captures import Capture

FIXTURES = Path(__file__).parents[1] / "fixtures"
SNAPSHOT = FIXTURES / "results.json"
EXPECTED = json.loads(SNAPSHOT.read_text())


def results(analysis):
    found = msgspec.to_builtins(analysis)
    verdict, gpu, history = found["verdict"], found.get("gpu") or {}, found.get("history") or {}
    figures = {
        **{key: verdict.get(key) for key in ("cause", "rank", "location", "max_speedup")},
        **{key: found.get(key) for key in ("breakdown_us", "step_us", "step_count", "flops")},
        **{key: gpu.get(key) for key in ("busy_us", "kernels", "exposed_communication_us")},
        "findings": {f["cause"]: [f["place"], f["location"]] for f in found.get("findings", ())},
        "stalls": {s["cause"]: [s["ratio"], s["location"]] for s in history.get("stalls", ())},
        "ranks": [rank["verdict"]["cause"] for rank in found.get("ranks", ())],
        "late_us": [lag["late_us"] for lag in found.get("lags", ())],
    }
    return {key: value for key, value in figures.items() if value not in (None, {}, [])}


def judge(path):
    if not (path / "capture.json").exists():
        return analyze([path])
    capture = msgspec.json.decode((path / "capture.json").read_bytes(), type=Capture)
    return analyze_capture(capture, path)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_recording_gives_the_results_that_it_gave(name, request):
    origin, _, relative = name.partition(":")
    folder = request.getfixturevalue("public_traces") if origin == "public" else FIXTURES
    found = results(judge(folder / relative))
    if request.config.getoption("--update-golden"):
        EXPECTED[name] = found
        rows = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in EXPECTED.items())
        SNAPSHOT.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    assert found == EXPECTED[name]
