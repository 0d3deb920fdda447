"""A pytest plugin that seeds each test, and writes down all that the agent must not change."""

import hashlib
import json
import os
import random
import re

import numpy
import pytest
import torch

VARYING = re.compile(r"0x[0-9a-f]+|/tmp/\S+|\d+(\.\d+)?(e-?\d+)?|\x1b\[[\d;]*m|-{4,}")
"""Addresses, temporary paths, and times, with their colours and their columns' widths."""
weights, seen = [], {}
add_param_group = torch.optim.Optimizer.add_param_group


def noting_weights(optimizer, group):
    add_param_group(optimizer, group)
    weights.extend(optimizer.param_groups[-1]["params"])


def pytest_configure():
    torch.optim.Optimizer.add_param_group = noting_weights
    numpy.random.bit_generator.randbits = random.getrandbits  # What an unseeded generator asks.


def pytest_collection_modifyitems(items):
    if only := os.environ.get("OBSERVER_ONLY"):
        items[:] = [item for item in items if item.nodeid in json.loads(only)]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    weights.clear()
    seen.update(outcome=[], output=[], warnings=[], traced=False)


def pytest_warning_recorded(warning_message, when):
    if when == "runtest":
        seen["warnings"].append(VARYING.sub("", str(warning_message.message)))


def pytest_runtest_logreport(report):
    seen["outcome"].append(report.outcome)
    if report.when == "teardown":
        seen["output"] = [lines_of(report.capstdout), lines_of(report.capstderr)]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    result = yield
    generators = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1:3]
    seen.update(weights=digest(map(values_of, weights)), generators=digest(generators))
    with open(os.environ["OBSERVER_FILE"], "a") as file:
        print(json.dumps({"test": item.nodeid, **seen}), file=file)
    return result


def note_profiler(*_):
    """Called after each optimizer's step, to count the tests that a trace really reached."""
    if not torch.compiler.is_compiling():
        seen["traced"] = seen.get("traced") or torch.autograd._profiler_enabled()


def pytest_sessionstart():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(note_profiler)


def lines_of(text):
    """A progress bar is redrawn as often as time allows, so only its last state counts."""
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
    return [" ".join(VARYING.sub("", line).split()) for line in lines]


def values_of(weight):
    try:
        return weight.detach().to_dense().tolist()
    except (RuntimeError, NotImplementedError, ValueError):  # It has no data yet.
        return None


def digest(things):
    return hashlib.sha256(repr(list(things)).encode()).hexdigest()
