"""Which suites are run, and how they are fetched."""

import subprocess
import sys
import sysconfig
import tarfile
from dataclasses import dataclass
from pathlib import Path

HOME = Path(__file__).parents[3] / ".venvs" / "outside"
PYTHON = HOME / "bin" / "python"


@dataclass(frozen=True)
class Suite:
    name: str
    version: str
    tests: str
    """Paths in its source package."""
    needs: str = ""
    """What its tests import, besides our own development packages."""
    select: str = ""
    """For pytest's `-k`."""
    short: str = ""
    """The same, for the short form, which leaves the suite out if this is empty."""
    source: str = "."

    @property
    def directory(self):
        return HOME / "suites" / f"{self.name}-{self.version}"


SUITES = (
    Suite(
        "pytorch_optimizer", "4.1.0",
        "tests/test_optimizers.py tests/test_optimizer_variants.py tests/test_gradients.py"
        " tests/test_wrapper_optimizers.py tests/test_lr_schedulers.py",
        short="test_wrapper_optimizers",
    ),
    Suite(
        "skorch", "1.4.0",
        "skorch/tests/test_net.py skorch/tests/test_classifier.py skorch/tests/test_regressor.py"
        " skorch/tests/test_dataset.py skorch/tests/callbacks",
        needs="scikit-learn==1.7.2 tabulate==0.9.0 pandas==2.3.3 flaky==3.8.1",
        short="test_regressor or test_lr_scheduler",
    ),
    Suite(
        "pytorch_ignite", "0.5.5",
        "tests/ignite/engine tests/ignite/handlers/test_param_scheduler.py"
        " tests/ignite/handlers/test_lr_finder.py tests/ignite/handlers/test_ema_handler.py"
        " tests/ignite/handlers/test_checkpoint.py",
        needs="matplotlib==3.10.7",
        select="not distrib and not gloo",
    ),
    Suite(
        "accelerate", "1.16.0",
        "tests/test_accelerator.py tests/test_data_loader.py tests/test_optimizer.py"
        " tests/test_state_checkpointing.py tests/test_hooks.py tests/test_scheduler.py",
        needs="parameterized==0.9.0",
        source="src",
    ),
    Suite(
        "stable_baselines3", "2.9.2",
        "tests/test_custom_policy.py tests/test_deterministic.py tests/test_train_eval_mode.py"
        " tests/test_predict.py",
        needs="gymnasium==1.2.2 cloudpickle==3.1.2",
    ),
    Suite(
        "opacus", "1.6.0",
        "opacus/tests/batch_memory_manager_test.py opacus/tests/dpdataloader_test.py"
        " opacus/tests/randomness_test.py opacus/tests/schedulers opacus/tests/poisson_test.py",
        needs="opt-einsum==3.4.0",
    ),
)  # fmt: skip


def chosen(short):
    return [suite for suite in SUITES if suite.short or not short]


def install(short):
    """Into an environment that also sees ours, so that it has the same torch."""
    if not PYTHON.exists():
        subprocess.run([sys.executable, "-m", "venv", HOME], check=True)
    ours = sysconfig.get_path("purelib")
    (Path(sysconfig.get_path("purelib", vars={"base": HOME})) / "ours.pth").write_text(ours)
    for suite in chosen(short):
        if suite.needs:
            pip("install", *suite.needs.split())
        if suite.directory.exists():
            continue
        wanted = f"{suite.name}=={suite.version}"
        pip("download", "--no-deps", "--no-binary", suite.name, "--dest", HOME, wanted)
        with tarfile.open(HOME / f"{suite.directory.name}.tar.gz") as archive:
            archive.extractall(suite.directory.parent, filter="data")


def pip(*arguments):
    result = subprocess.run([PYTHON, "-m", "pip", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
