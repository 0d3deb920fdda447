from types import SimpleNamespace

import pytest
from calls import token_files
from harness import Daemon
from nvml_double import NvmlDouble
from support import wait_until


@pytest.fixture
def auth(tmp_path):
    return token_files(tmp_path)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """A daemon with tokens, no cooldown and two GPUs, and a job on the second."""
    directory = tmp_path_factory.mktemp("node")
    double = NvmlDouble(directory)
    triggers = {"cooldown": 0, "budget": {"per_node": 100, "per_owner": 100}}
    with Daemon(double.env, triggers, auth=token_files(directory)) as daemon:
        job = daemon.train("train.py")
        double.set(1, processes=[job.pid], utilization=10)
        wait_until(lambda: daemon.processes()[0]["gpus"], "the job's GPU")
        job_id = daemon.status()["jobs"][0]["job"]["id"]
        yield SimpleNamespace(
            daemon=daemon, job=job, job_id=job_id, double=double, api=f"{daemon.url}/api/v1"
        )
    assert "Traceback" not in daemon.log, daemon.log
