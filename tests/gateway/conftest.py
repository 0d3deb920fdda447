import contextlib
from pathlib import Path
from types import SimpleNamespace

import pytest
from calls import Stub, token_files
from harness import JOB_PYTHON, Daemon
from nvml_double import NvmlDouble
from support import free_port, wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two daemons with their triggers off and no cooldown, and a rank of one job on each."""
    directory = tmp_path_factory.mktemp("cluster")
    auth = token_files(directory)
    triggers = {"cooldown": 0, "budget": {"per_node": 100, "per_owner": 100}}
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env = {**rendezvous, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        people, nodes = stack.enter_context(Stub()), []
        for rank in range(2):
            double = NvmlDouble(directory / f"gpus{rank}")
            settings = {"auth": auth, "webhook": {"url": people.url}}
            daemon = Daemon(double.env | {"no_proxy": "127.0.0.1"}, triggers, **settings)
            stack.enter_context(daemon)
            program = Path(__file__).with_name("ranks.py")
            job = daemon.run(JOB_PYTHON, program, env=env | {"RANK": str(rank)})
            double.set(rank, processes=[job.pid], utilization=95)
            nodes.append(SimpleNamespace(daemon=daemon, job=job, double=double))
        for node in nodes:
            node.daemon.wait_for_steps(node.job, 10)
            wait_until(lambda node=node: node.daemon.processes()[0]["gpus"], "the rank's GPU")
        (job_id,) = {node.daemon.status()["jobs"][0]["job"]["id"] for node in nodes}
        daemons = [node.daemon for node in nodes]
        yield SimpleNamespace(
            nodes=nodes,
            daemons=daemons,
            urls=[daemon.url for daemon in daemons],
            job_id=job_id,
            people=people,
            token_file=auth["control_token_file"],
            joined=lambda: [capture for capture in daemons[0].captures("done") if capture["nodes"]],
        )
    for daemon in daemons:
        assert "Traceback" not in daemon.log, daemon.log
