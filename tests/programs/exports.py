"""A job that never trains uses torch's compilers on its model, and prints what they make."""

import copy
import pickle
import sys
import time
import warnings

import torch
import torch.fx.experimental.proxy_tensor

warnings.simplefilter("ignore")
torch.manual_seed(0)
torch.set_grad_enabled(False)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x).relu()


class OwnCall(Block):
    def __call__(self, x):
        return super().__call__(x) + 1


class Chain(Block):
    def forward(self, x, depth):
        return self(x, depth - 1) if depth else x


model, x = torch.nn.Sequential(Block(), Block()), torch.ones(2, 8)


def serve(seconds, served=model):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        served(x)
        time.sleep(0.005)


def exports():
    for _ in range(4):
        serve(1)
        print(torch.jit.trace(model, x).code, torch.jit.script(model).code)
        print(torch.fx.symbolic_trace(model).code)
        print(torch.fx.experimental.proxy_tensor.make_fx(model)(x).code)
        print(pickle.loads(pickle.dumps(copy.deepcopy(model)))(x).sum().item())
    print(torch.export.export(model, (x,)).graph)


def compiles():
    def backend(graph, _):
        print(graph.code)
        return graph

    hooked = torch.nn.Sequential(OwnCall(), Block())
    hooked[1].register_forward_hook(lambda _module, _input, output: output * 2)
    compiled = torch.compile(hooked, backend=backend)
    serve(2)
    serve(2, compiled)
    serve(1, torch.compile(lambda x: model(x) + 1, backend=backend))
    serve(1, compiled)
    torch.optim.SGD(hooked.parameters()).step()
    serve(1, compiled)


def recurses():
    serve(2)
    print(Chain()(x, (sys.getrecursionlimit() - 150) // 4).sum().item())


def pickles():
    serve(3)
    print(pickle.loads(pickle.dumps(torch.nn.Module.__call__))(model, x).sum().item())


globals()[sys.argv[1]]()
