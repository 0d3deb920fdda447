import os
import subprocess
import sys
from pathlib import Path

import pytest

from underrun.analysis import analyze

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def recorded():
    """The path of a trace that was recorded on an H200 with a planted fault."""
    return lambda fault: HERE.parent / "fixtures" / "traces" / f"h200_{fault}.json.gz"


@pytest.fixture(scope="session")
def public_traces():
    if not (directory := os.environ.get("UNDERRUN_TEST_TRACES")):
        pytest.skip("UNDERRUN_TEST_TRACES does not name a folder of public traces")
    return Path(directory)


@pytest.fixture(scope="session")
def cpu_traces(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cpu_traces")
    subprocess.run([sys.executable, HERE / "cpu_jobs.py", directory], check=True)
    return directory


@pytest.fixture
def analyze_bytes(tmp_path):
    def run(data, name="trace.json"):
        (tmp_path / name).write_bytes(data)
        return analyze([tmp_path / name])

    return run
