"""Jobs that do not train, and upset the counting of their model's calls. Name one."""

import contextlib
import inspect
import os
import sys
import threading
import time
from unittest import mock

import torch

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
x = torch.ones(2, 8)
(runtime,) = (module for name, module in sys.modules.items() if name.endswith(".agent.runtime"))
recorder = runtime.attach().recorder


def is_wrapped():
    return hasattr(torch.nn.Module.__call__, "__wrapped__")


def serve_until_counted():
    steps, deadline = recorder.steps, time.monotonic() + 20
    while recorder.steps < steps + 2:
        assert time.monotonic() < deadline, "its calls are not counted"
        model(x)


def recurses_with_a_high_limit():
    """Each wrapper that is on the stack takes some of the C stack, which does not grow."""

    class Chain(torch.nn.Linear):
        def forward(self, depth):
            return self(depth - 1) if depth else [frame.function for frame in inspect.stack(0)]

    sys.setrecursionlimit(10**6)
    assert Chain(1, 1)(300).count("wrapper") < 100


def is_interrupted_at_each_line():
    def interrupt(_frame, event, _argument):
        nonlocal lines_left
        lines_left -= event == "line"
        if lines_left == 0:
            raise KeyboardInterrupt
        return interrupt

    serve_until_counted()
    for lines in range(1, 300):
        lines_left = lines
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(interrupt)
            model(x)
            sys.settrace(None)
        serve_until_counted()
    assert lines_left > 0


def trains_under_a_patch():
    call = torch.nn.Module.__call__
    with mock.patch.object(torch.nn.Module, "__call__", lambda *arguments: call(*arguments)):
        torch.optim.SGD(model.parameters()).step()
    model(x)
    assert not is_wrapped()


def goes_on_with_a_graph():
    serve_until_counted()
    with contextlib.suppress(Exception):  # There is no graph, but the agent's hook comes first.
        torch.cuda.CUDAGraph.capture_begin(None)
    assert recorder.about_work()["work"] == "uncounted"


def goes_on_with_a_frozen_model():
    frozen = torch.nn.ReLU()  # Like one of `torch.jit.freeze`, it shows no parameters.
    serve_until_counted()
    before = time.perf_counter()
    frozen(x)
    assert recorder.progressed_at > before


def names_a_thread_by_number():
    thread = threading.Thread(target=time.sleep, args=(600,), daemon=True)
    thread._name = 7
    thread.start()
    while True:
        model(x)
        time.sleep(0.01)


def waits_for_its_trainer():
    serve_until_counted()
    if os.fork():
        os.wait()
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        optimizer.step()
        time.sleep(0.01)


globals()[sys.argv[1]]()
