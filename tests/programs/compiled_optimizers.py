"""Compiles optimizers' steps in several ways, and prints the graphs that dynamo made."""

import hashlib
import sys

import loop
import torch


class Sign(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad.sign(), alpha=0.1)


def run(kind, directly, fullgraph):
    def backend(graph, _inputs):
        graphs.append(graph.code)
        return graph.forward

    torch._dynamo.reset()
    graphs, optimizer = [], kind(loop.model.parameters())
    step = optimizer.step if directly else lambda: optimizer.step()
    step = torch.compile(step, backend=backend, fullgraph=fullgraph)
    for _ in range(3):
        step()
    print("graphs", len(graphs), hashlib.sha256(repr(graphs).encode()).hexdigest())
    if runtime := sys.modules.get("_underrun_agent"):
        agent = runtime.attach()
        print("steps", agent.recorder.steps)
        agent._sources = type(agent._sources)()  # The next optimizer counts from its first step.


loop.model(torch.ones(16)).sum().backward()
run(torch.optim.SGD, directly=True, fullgraph=False)
run(torch.optim.SGD, directly=False, fullgraph=False)
run(Sign, directly=False, fullgraph=False)
run(Sign, directly=True, fullgraph=True)
run(Sign, directly=False, fullgraph=True)
