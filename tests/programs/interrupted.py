"""Interrupts a capture at each line of the agent that it runs, in turn, as a signal handler may.

It orders its own captures, since there are thousands. Name a way for them to end.
"""

import gc
import os
import sys
import tempfile
from collections import Counter

import loop
import torch
from _underrun.agent import failures, runtime, stacks
from _underrun.agent.request import CaptureState, Request

agent = runtime.attach()
agent.connect = lambda: None  # No thread of the agent's tidies up after the training thread.
network = torch.nn.Linear(16, 1)
optimizer, source = (
    torch.optim.SGD(network.parameters()),
    iter(torch.utils.data.DataLoader(range(10**9))),
)
os.environ["TMPDIR"] = scratch = tempfile.mkdtemp()


class Timeout(Exception):
    pass


def fork():
    if os.fork() == 0:
        os._exit(0)
    os.wait()


def profile():
    failures.guarded(agent.tracer.before_jobs_profiler)
    sys.settrace(None)  # From here on the profiler is the job's to start and stop.
    with torch.autograd.profiler.profile(use_kineto=True):
        pass


def evaluate():
    agent.evaluation._signs.clear()
    network.eval()


ending = {"whole": lambda: None, "evaluation": evaluate, "fork": fork, "profiler": profile}[
    sys.argv[1]
]


def step():
    loop.learn(network, optimizer, next(source) * torch.zeros(16))


def order():
    guards = agent.tracer.guards
    guards.job_profiles, guards.closed_because, guards._measured = False, None, None
    capture = CaptureState(Request("id", steps=2, stacks=True, shapes=True, memory=True))
    agent.begin_capture(capture)
    return capture


def run(capture, ending=lambda: None):
    for _ in range(20):
        if not capture.finished:
            step()
            if capture.steps == 1:
                ending()
    assert capture.finished


def trial(target, error):
    """Returns the lines that ran, each with the count of its runs so far."""
    runs, lines = Counter(), []

    def trace(frame, event, _):
        if not stacks.is_agent(frame.f_code.co_filename) or os.getpid() != pid:
            return None
        if event == "line":
            line = os.path.basename(frame.f_code.co_filename), frame.f_lineno, frame.f_code.co_name
            runs[line] += 1
            lines.append((*line, runs[line]))
            if lines[-1] == target and not in_fork_hook(frame):
                raised.append(error)
                raise error
        return trace

    capture, raised, caught, pid = order(), [], [], os.getpid()
    sys.settrace(trace)
    try:
        run(capture, ending)
    except (KeyboardInterrupt, Timeout) as arrived:
        caught.append(arrived)  # With its traceback, which a notebook keeps too.
    sys.settrace(None)
    assert caught == raised, f"the interrupt at {target} was lost"
    run(capture)
    step()
    capture.discard_trace()
    assert state() == before, f"the interrupt at {target} left {state()} for {before}"
    return lines


def in_fork_hook(frame):
    """Python discards an exception in any such hook. Ours finds nothing left to do."""
    while frame and frame.f_locals.get("function") != agent.before_fork:
        frame = frame.f_back
    return frame is not None


def state():
    ranges = torch.autograd.profiler.record_function
    return (
        loop.is_profiled(), sys.getprofile(), list(gc.callbacks), ranges.__enter__, ranges.__exit__,
        os.fork, os.listdir(scratch), failures.problems[:], agent.recorder.phase,
    )  # fmt: skip


for _ in range(3):
    step()
before = state()
trial(None, None)
found = trial(None, None)
if sys.argv[1] != "whole":  # The lines before the ending are the same in all.
    found = found[[line[2] for line in found].index("interrupt") - 30 :]
last = {line[:3]: line for line in found}
targets = sorted({line for line in found if line[3] <= 2} | set(last.values()))
for number, target in enumerate(targets):
    trial(target, (KeyboardInterrupt(), Timeout())[number % 2])
    if number % 10 == 0:
        sound = order()
        run(sound)
        assert sound.steps and b"ProfilerStep#" in b"".join(sound.trace.read()), sound.notes
        sound.discard_trace()
os.rmdir(scratch)
print(len(targets))
