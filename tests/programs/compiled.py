"""Compiles its model, or its whole step, and prints what dynamo did."""

import sys
import time

import loop
import torch
from torch._dynamo.utils import counters

graphs = []


def backend(graph, _inputs):
    graphs.append(graph)
    return graph.forward


class Frozen(torch.nn.Module):
    def forward(self, batch):
        loop.model.eval()
        with torch.profiler.record_function("inside"):
            return loop.model(batch)


def stall_once(_):
    """An overdue step makes the agent watch module calls."""
    profiled.append(loop.is_profiled())
    total = counters["frames"]["total"]
    if "stop" not in loop.flags:  # Dynamo may have counted the signal's handler.
        frames.append(total)
    if profiled[-1] and sum(profiled) == 2:
        time.sleep(1)
    if sum(profiled) >= 2 or limit:
        late_comer(torch.ones(16))  # Is first compiled while that step is overdue.


profiled, frames = [], []
late_comer = torch.compile(lambda batch: loop.model[0](batch), backend=backend)
limit = int(sys.argv[2]) if len(sys.argv) > 2 else None
if sys.argv[1] == "model":
    network = torch.compile(Frozen(), backend=backend, fullgraph=torch.__version__ >= "2.5")
    network.parameters = loop.model.parameters
    loop.train(stall_once, network=network, limit=limit)
else:
    loop.learn = torch.compile(loop.learn, backend=backend)
    loop.train(stall_once, limit=limit)
print("graphs", len(graphs), "frames", frames[-1])
