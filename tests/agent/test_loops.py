"""Every kind of loop is counted rightly and captured, with the real packages."""

import base64
import re
import signal

import pytest
from support import wait_until

from underrun.agent.recorder import ROW
from underrun.protocol import STEP_COLUMNS


@pytest.mark.parametrize(
    ("kind", "phases"),
    [
        ("accumulation", {"data"}),
        ("two_optimizers", {"data"}),
        ("critic_twice", {"data"}),
        ("closure", {"data"}),
        ("a_call_for_each_group", {"data"}),
        ("a_call_for_each_parameter_without_autograd", {"data"}),
        ("other_parameters_in_each_step", {"data"}),
        ("iterable_dataset", {"data"}),
        ("second_thread", {"data"}),
        ("inference", {"data"}),
        ("lightning", {"data", "evaluation", "checkpoint"}),
        ("hugging_face_trainer", {"data", "evaluation", "checkpoint"}),
        ("accelerate", {"data", "checkpoint"}),
        ("fsdp", {"data", "checkpoint"}),
    ],
)
def test_a_loop_is_counted_timed_and_captured(daemon, kind, phases):
    env = {"HF_HUB_OFFLINE": "1", "MALLOC_MMAP_THRESHOLD_": "131072", "TMPDIR": daemon.directory}
    job = daemon.train("loops.py", kind, steps=110, env=env)
    capture = daemon.capture()
    assert capture["state"] == "done"
    assert capture["processes"][0]["steps"] > 0, capture
    if kind == "inference":
        (process,) = daemon.processes()
        assert process["samples_per_second"] > 0
        assert process["step_quantiles_s"]["p50"] <= process["step_quantiles_s"]["p99"]
    job.process.send_signal(signal.SIGUSR2)
    job.wait_for("made ")
    made = int(re.search(r"made (\d+) steps", job.output)[1])
    wait_until(lambda: daemon.processes()[0]["step_age_s"] > 0.5, "the last report")
    assert [process["steps"] for process in daemon.processes()] == [made]
    for phase in ("data", "evaluation", "checkpoint"):
        (seconds,) = daemon.metric("underrun_process_phase_seconds_total", phase=phase)
        assert seconds > 0 if phase in phases else seconds < 0.1, phase


def test_every_fetch_is_timed_and_the_start_of_an_epoch_is_told_apart(daemon):
    daemon.train("loops.py", "short_epochs", steps=200)
    recording = daemon.evidence(daemon.capture(), "recording")
    packed = ROW.iter_unpack(base64.b64decode(recording["steps"]))
    rows = [dict(zip(STEP_COLUMNS, row, strict=True)) for row in packed]
    assert len(rows) == recording["step_count"] - 1
    for number, row in enumerate(rows, start=2):
        assert 0 < row["data"] < row["duration"] and row["loader"] == 0, (number, row)
        assert (row["restart"] > 0) == (number % 10 == 1), (number, row)
