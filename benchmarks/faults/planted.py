"""The old jobs: nine faults that begin partway through `train.py`, each in three models."""

from scenarios import UNTIMED, Run, Scenario

FIXES = {"checkpoint": "--save-each-epoch", "recompile": "--anneal"}
"""The other faults are fixed by taking the stall, the lock, the call or the graph away."""


def _run(name, arguments, ranks, hangs=False):
    return Run(name, "train.py", tuple(arguments), ranks, min(ranks, 2), daemon=True, hangs=hangs)


def _healthy(model, flags="", ranks=1):
    name = "-".join(["healthy", model, *flags.replace("--", "").split(), f"{ranks}_ranks"])
    return _run(name.removesuffix("-1_ranks"), [model, *flags.split(), "--seconds=12"], ranks)


def _planted(kind, model, cause, fault, flags="", every=1, ranks=1, rank=None):
    arguments = [model, *flags.split(), f"--fault={fault}", f"--every={every}"]
    arguments += [] if rank is None else [f"--rank={rank}"]
    found = _run(f"{kind}-{model}", arguments, ranks, hangs=cause == "hang")
    fixed = _healthy(model, f"{flags} {FIXES.get(fault, '')}", ranks)
    phase = None if cause in UNTIMED else "training"
    return Scenario("old", found, fixed, (cause,), fault, phase, rank)


def _on_three_models(fault, cause, flags=("", "", ""), every=(1, 1, 1)):
    forms = zip(("mlp", "conv", "transformer"), flags, every, strict=True)
    return [_planted(fault, model, cause, fault, *form) for model, *form in forms]


SCENARIOS = (
    *_on_three_models("slow_dataset", "input", ("", "--workers 2", "")),
    *_on_three_models("slow_collate", "input", ("", "", "--workers 1")),
    *_on_three_models("blocking_log", "host", every=(1, 10, 50)),
    *_on_three_models("gc", "gc"),
    *_on_three_models("checkpoint", "checkpoint", every=(10, 25, 50)),
    *_on_three_models("recompile", "compile", ["--compile"] * 3),
    _planted("slow_rank", "mlp", "straggler", "slow_dataset", ranks=2, rank=1),
    _planted("slow_rank", "conv", "straggler", "blocking_log", every=30, ranks=2, rank=0),
    _planted("slow_rank", "transformer", "straggler", "blocking_log", ranks=2, rank=1),
    _planted("deadlock", "mlp", "hang", "deadlock"),
    _planted("deadlock", "conv", "hang", "lost_message", ranks=2, rank=1),
    _planted("deadlock", "transformer", "hang", "extra_barrier", ranks=3, rank=2),
    *_on_three_models("leak", "memory_growth"),
)
OTHER_HEALTHY = (_healthy("lstm"), _healthy("transformer", "--save-each-epoch --accumulate 4"))
"""Those that are no job's twin."""
