"""Trains on the CPU, while the agent believes that it has a GPU, and prints what it asks of that.

Arguments: CUDA's version, how many traces lack kernels, and one of the functions below.
"""

import ctypes
import sys
import threading
import time
import warnings
from unittest import mock

import loop
import torch

QUEUE_S = 0.3
# The agent that the daemon publishes has a package name of its own.
(kineto,) = (module for name, module in sys.modules.items() if name.endswith(".agent.kineto"))
version, lacking, scenario = sys.argv[1:]
answers = iter([True] * int(lacking))
getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
disable = torch._C._autograd._disable_profiler
graph_is_open = threading.Event()


def synchronize(_):
    print("waited during a capture" if graph_is_open.is_set() else "waited")
    time.sleep(QUEUE_S)


def disable_and_tell():
    if (teardown := getenv(b"TEARDOWN_CUPTI")) is not None:
        print("teardown", teardown.decode())
    return disable()


warnings.simplefilter("ignore")
torch.version.cuda = version
torch.cuda.synchronize, torch.cuda.default_stream = synchronize, mock.Mock()
torch._C._autograd._disable_profiler = disable_and_tell
kineto.cuda.devices = lambda: [0]
kineto.Session.lacks_kernels = lambda _: next(answers, False)
torch._C._CUDAGraph.__new__ = lambda kind, *_: object.__new__(kind)
torch._C._CUDAGraph.__init__ = lambda *_: None
torch._C._CUDAGraph.capture_begin = lambda *_, **__: graph_is_open.set()
torch._C._CUDAGraph.capture_end = lambda _: graph_is_open.clear()
graph = torch.cuda.CUDAGraph()


def eager():
    loop.train()


def graphed():
    graph.capture_begin()
    graph.capture_end()
    loop.train()


def captures_until_told():
    """On another thread, until SIGUSR1."""

    def capture():
        graph.capture_begin()
        while "fault" not in loop.flags:
            time.sleep(0.01)
        graph.capture_end()
        print("captured")

    threading.Thread(target=capture, daemon=True).start()
    graph_is_open.wait()
    loop.train()


def captures_during_a_trace():
    """On a thread that the training thread waits for, so that the trace cannot stop first."""
    traced = []

    def after_step(_):
        traced.append(loop.is_profiled())
        if sum(traced) == 3 and traced[-1]:
            thread = threading.Thread(target=graph.capture_begin)
            thread.start()
            thread.join()

    loop.train(after_step)


globals()[scenario]()
