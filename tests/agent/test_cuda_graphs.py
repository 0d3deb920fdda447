"""What the agent decides for a job that uses CUDA graphs. `tests/gpu` has what CUDA then does."""

import re
import signal
from types import SimpleNamespace

import pytest
from torch.autograd import DeviceType

from underrun.agent.kineto import lacks_kernels


def start(daemon, scenario, cuda="13.0", lacking=0, teardown=None):
    return daemon.train(
        "pretend_cuda.py", cuda, lacking, scenario, env={"TEARDOWN_CUPTI": teardown}
    )


def traced(daemon):
    (process,) = daemon.capture(steps=5)["processes"]
    return process


def teardowns(job):
    """One for each trace of the GPU."""
    return re.findall(r"teardown (\d)", job.output)


def test_graphs_are_traced_on_the_gpu_with_cupti_left_attached(daemon):
    job = start(daemon, "graphed")
    process = traced(daemon)
    assert (process["steps"], process["note"]) == (5, None)
    assert teardowns(job) == ["0", "0"], "the step that is measured, and the trace"
    assert job.finish() == 0, job.output


@pytest.mark.parametrize(("cuda", "teardown"), [("12.8", None), ("13.0", "1")])
def test_graphs_keep_a_trace_to_the_host_where_that_was_not_found_safe(daemon, cuda, teardown):
    job = start(daemon, "graphed", cuda, teardown=teardown)
    process = traced(daemon)
    assert (process["steps"], process["gpu_lost_s"]) == (5, None)
    assert process["note"].startswith("host only")
    assert "waited" not in job.output


def test_without_graphs_cupti_is_torn_down_and_the_queue_is_no_loss(daemon):
    job = start(daemon, "eager")
    process = traced(daemon)
    assert teardowns(job) == ["1"]
    assert 0 < process["gpu_lost_s"] <= process["pause_s"] - 0.3
    assert "the GPU lost" in daemon.cli("show", daemon.captures()[0]["id"]).stdout


@pytest.mark.parametrize(("lacking", "traces", "noted"), [(1, 2, False), (9, 3, True)])
def test_a_trace_that_lacks_kernels_is_taken_again(daemon, lacking, traces, noted):
    job = start(daemon, "graphed", lacking=lacking)
    capture = daemon.capture(steps=5)
    (process,), events = capture["processes"], daemon.evidence(capture, "trace")["traceEvents"]
    assert (process["steps"], bool(process["note"])) == (5, noted)
    assert sum(event.get("name", "").startswith("ProfilerStep#") for event in events) == 5
    assert len(teardowns(job)) >= 1 + traces


def test_no_trace_begins_while_another_thread_captures_a_graph(daemon):
    job = start(daemon, "captures_until_told")
    process = traced(daemon)
    assert (process["steps"], teardowns(job), "waited" in job.output) == (0, [], False)
    assert "CUDA graph" in process["note"]
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for("captured")
    assert traced(daemon)["steps"] == 5


def test_a_stop_does_not_wait_for_the_gpu_while_a_graph_is_captured(daemon):
    job = start(daemon, "captures_during_a_trace")
    assert "CUDA graph" in traced(daemon)["note"]
    assert (teardowns(job), "waited" in job.output) == (["0"], False)
    assert job.finish() == 0, job.output


def events(device, name, ids):
    fields = {"device_type": lambda: device, "name": lambda: name}
    return [SimpleNamespace(correlation_id=lambda id_=id_: id_, **fields) for id_ in ids]


@pytest.mark.parametrize(
    ("ran", "lacking"),
    [
        (range(105), False),
        (range(103), False),
        (range(1, 105), True),
        (range(50), True),
        ((), True),
    ],
)
def test_a_few_kernels_may_be_lost_but_no_graph(ran, lacking):
    launches = [
        *events(DeviceType.CPU, "cudaGraphLaunch", range(5)),
        *events(DeviceType.CPU, "cudaLaunchKernelExC", range(5, 105)),
        *events(DeviceType.CPU, "aten::mm", range(200, 300)),
    ]
    assert lacks_kernels(launches + events(DeviceType.CUDA, "gemm", ran)) == lacking
