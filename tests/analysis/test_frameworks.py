"""A real job in each framework is known by it, and is advised in its terms."""

import gc
import gzip
import json
import os
import sys
import types
import weakref
from importlib.util import find_spec

import pytest
from harness import PROGRAMS, underrun

pytestmark = pytest.mark.slow

JOB = PROGRAMS / "frameworks.py"
TRAINER = ["trainer", "accelerate"]
FIXES = {"input": "more_workers", "host": "move_host_work", "checkpoint": "save_less_often"}


def profiled(directory, framework, fault):
    job, env = (sys.executable, JOB, framework, fault), {**os.environ, "OMP_NUM_THREADS": "1"}
    result = underrun("profile", "--output", directory / "out", "--", *job, env=env, cwd=directory)
    assert result.returncode == 0, result.stderr
    return json.loads(gzip.decompress((directory / "out" / "analysis.json.gz").read_bytes()))


@pytest.mark.parametrize(
    ("framework", "fault", "frameworks", "words"),
    [
        ("trainer", "input", TRAINER, "`dataloader_num_workers="),
        ("trainer", "checkpoint", TRAINER, "`save_steps`"),
        ("accelerate", "input", ["accelerate"], "`num_workers="),
        ("lightning", "host", ["lightning"], "Move that work"),
        ("pytorch_lightning", "checkpoint", ["lightning"], "`every_n_train_steps`"),
        ("deepspeed", "input", ["deepspeed"], "`num_local_io_workers="),
        ("closure", "host", [], "Move that work"),
    ],
)
def test_a_job_is_advised_in_its_own_terms(tmp_path, framework, fault, frameworks, words):
    if framework == "deepspeed" and not find_spec(framework):
        pytest.skip("DeepSpeed is not installed")
    analysis = profiled(tmp_path, framework, fault)
    verdict = analysis["verdict"]
    assert analysis["facts"]["frameworks"] == frameworks
    assert verdict["cause"] == fault
    assert words in {fix["id"]: fix["advice"] for fix in verdict["fixes"]}[FIXES[fault]]
    assert fault != "host" or verdict["location"].endswith(" in stall")
    assert "fused" not in verdict["advice"]


def test_the_agent_knows_how_a_job_is_set_up(tmp_path):
    facts = profiled(tmp_path, "bare", "input")["facts"]
    assert facts["frameworks"] == []
    assert facts["versions"].keys() >= {"python", "torch", "transformers", "accelerate"}
    assert (facts["autocast"], facts["tf32_matmul"], facts["uses_gpu"]) == (True, True, False)
    assert facts["switches"] == ["no_allocator_cache"]
    assert 0 < facts["cpus"] <= len(os.sched_getaffinity(0))
    [optimizer], [loader] = facts["optimizers"], facts["loaders"]
    assert (optimizer["name"], optimizer["dtype"]) == ("AdamW", "bfloat16")
    assert optimizer["options"]["fused"] and not optimizer["offloaded"]
    assert (loader["dataset"], loader["workers"], loader["pin_memory"]) == ("Rows", 0, False)


def test_gathering_facts_runs_no_code_of_the_job_and_keeps_none_of_its_objects(monkeypatch):

    import torch

    from underrun.agent import facts

    ran = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            ran.append(function)
            return function(*args, **(kwargs or {}))

    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            ran.append(name)
            return super().__getattribute__(name)

    class Wrapper(torch.optim.SGD):
        def __getattribute__(self, name):
            ran.append(name)
            return super().__getattribute__(name)

    optimizer = Wrapper(torch.nn.Linear(2, 2).parameters(), foreach=True)
    weight = weakref.ref(optimizer.param_groups[0]["params"][0])
    monkeypatch.setattr(facts, "_notes", facts._Notes())
    with monkeypatch.context() as patch, Watching():
        patch.setitem(sys.modules, "deepspeed", Lazy("deepspeed"))
        ran.clear()
        facts.note_optimizer(optimizer)
        [noted] = facts.gather()["optimizers"]
        assert ran == []
    assert (noted["name"], noted["dtype"], noted["options"]["foreach"]) == (
        "Wrapper",
        "float32",
        True,
    )
    del optimizer
    gc.collect()
    assert weight() is None
