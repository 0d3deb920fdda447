"""The jobs that the agent's cost is measured on."""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import statistics
import sys
import threading
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

EVENTS_PER_LAYER = 57
"""Of a Linear and a ReLU, forward and backward, with SGD. The benchmark prints the true count."""
STEPS_A_TURN = 128
"""As many as the flight recorder packs at once, so that every turn pays for that."""
COMPARE_S = 5


def events(count):
    """Trains for ever with about so many events a step. SIGUSR1 makes it sleep in each."""
    slow = []
    signal.signal(signal.SIGUSR1, lambda *_: slow.append(True))
    pairs = [
        (torch.nn.Linear(8, 8), torch.nn.ReLU()) for _ in range(int(count) // EVENTS_PER_LAYER)
    ]
    model = torch.nn.Sequential(*itertools.chain(*pairs))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    while True:
        optimizer.zero_grad()
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
        time.sleep(0.2 if slow else 0.02)


def fixed_work(steps):
    """Trains an MLP for so many steps, and prints when it was done."""
    layers = [layer for _ in range(16) for layer in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    began = time.time()
    for batch in DataLoader(torch.ones(int(steps) * 32, 256), batch_size=32):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
    print(began, time.time())


class Idle(torch.optim.Optimizer):
    def step(self):
        pass


def turn_us(step):
    """The mean of a turn's steps, after a few that warm the caches."""
    for _ in range(8):
        step()
    began = time.perf_counter()
    for _ in range(STEPS_A_TURN):
        step()
    return (time.perf_counter() - began) / STEPS_A_TURN * 1e6


def start_twin(step):
    """Forks a copy that no tool watches, and returns a function that has it take a turn."""
    ours, theirs = multiprocessing.Pipe()
    if os.fork() == 0:
        ours.close()
        with contextlib.suppress(EOFError):
            while theirs.recv():
                theirs.send(turn_us(step))
        os._exit(0)
    return lambda: ours.send(True) or ours.recv()


def compare(step, twin):
    """The twin's step and the excess over it. Turns alternate, so that drift cancels."""
    pairs, deadline = [], time.monotonic() + COMPARE_S
    while time.monotonic() < deadline:
        pairs.append((twin(), turn_us(step)))
    plain_us = statistics.median(plain for plain, _ in pairs)
    return plain_us, statistics.median(ours - plain for plain, ours in pairs)


def overhead(tool, kind, output):
    """Times a step against a twin's, before and after the tool is switched on."""
    model = torch.nn.Linear(1, 1)
    optimizer = (
        torch.optim.SGD(model.parameters(), lr=0)
        if kind == "full"
        else Idle(model.parameters(), {})
    )
    batches = iter(DataLoader(range(10**9), batch_size=None, collate_fn=lambda _: ones))
    ones = torch.ones(1)

    def full():
        optimizer.zero_grad()
        model(next(batches)).backward()
        optimizer.step()

    step = {
        "full": full,
        "step": lambda: optimizer.step(),
        "fetch": lambda: (next(batches), optimizer.step()),
    }[kind]
    # A process's first thread slows its every lock and malloc, and any job on a GPU has several.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    turn_us(step)
    twin = start_twin(step)
    _, bias_us = compare(step, twin)  # Their pages lie differently in the caches.
    with contextlib.ExitStack() as stack:
        plain_us, excess_us = compare(switch_on(tool, model, step, stack), twin)
        result = {"plain_us": plain_us, "added_us": excess_us - bias_us}
        if tool == "underrun" and kind == "full":
            result["thread_share"] = agent_thread_share(step)
        Path(output).write_text(json.dumps(result))
        os._exit(0)  # The peers' closing reports are not under test.


def switch_on(tool, model, step, stack):
    if tool == "underrun":
        import underrun

        underrun.register()
    elif tool == "gpuprof":
        import gpuprof

        stack.enter_context(gpuprof.profile("cost"))
    elif tool == "traceml":
        import traceml_ai as traceml

        traceml.init(mode="auto")

        def traced():
            with traceml.trace_step(model):
                step()

        return traced
    return step


def agent_thread_share(step):
    """Of a core, at 100 steps a second."""
    (ident,) = set(sys._current_frames()) - {thread.ident for thread in threading.enumerate()}
    clock = time.pthread_getcpuclockid(ident)
    for seconds in (3, 20):  # The first round lets it catch up with the fast steps.
        cpu, began = time.clock_gettime(clock), time.monotonic()
        while time.monotonic() - began < seconds:
            step()
            time.sleep(0.01)
    return (time.clock_gettime(clock) - cpu) / (time.monotonic() - began)


globals()[sys.argv[1]](*sys.argv[2:])
