"""A process that only calls a model may wait while the others of its job work."""

import pytest
from harness import Daemon
from support import wait_until


@pytest.mark.slow
def test_a_launcher_that_has_called_a_model_does_not_hang_beside_its_trainer():
    with Daemon(triggers={"hang": {"for": "5s"}}) as daemon:
        daemon.train("served.py", "waits_for_its_trainer", steps=2, env={"UNDERRUN_RUN_ID": "one"})
        wait_until(lambda: max(p["steps"] for p in daemon.processes()) > 700, "the trainer")
        (job,) = daemon.status()["jobs"]
        assert len(job["processes"]) == 2
        assert daemon.trigger("hang")["state"] == "ok"
