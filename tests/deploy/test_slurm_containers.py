"""Jobs in containers, on a cluster that is set up as the manual says."""

import re
import subprocess
from pathlib import Path

import pytest
from deploy.slurm_cluster import MANUAL, SCRIPTS, Slurm
from harness import Daemon
from support import require_program

BOOTSTRAP = "/run/underrun/underrun.sock.d"


@pytest.fixture(scope="module")
def slurm():
    with Daemon() as daemon, Slurm(daemon.socket.parent, [0], "linuxproc") as running:
        yield running


@pytest.fixture
def pyxis(slurm):
    """The variables under which a step runs in a container that lacks our scripts."""
    year, month = map(int, re.findall(r"\d+", slurm.run("sinfo", "--version"))[:2])
    plugin, source = slurm.directory / "container.so", Path(__file__).with_name("spank_container.c")
    flags = ["-shared", "-fPIC", f"-DSLURM_VERSION={year << 16 | month << 8}"]
    subprocess.run([require_program("cc"), *flags, source, "-o", plugin], check=True)
    (slurm.directory / "plugstack.conf").write_text(f"required {plugin}\n")
    return {"HIDDEN": str(slurm.directory / "scripts")}


def test_a_pyxis_step_runs_and_inherits_the_agent_from_the_login_shell(slurm, pyxis):
    (profile,) = re.findall(r"echo '(export PYTHONPATH=.*)'", MANUAL.read_text())
    login = f"unset PYTHONPATH; {profile}; srun printenv PYTHONPATH"
    assert slurm.run("sh", "-c", login, env=pyxis) == BOOTSTRAP


def test_a_task_prolog_would_fail_that_step_as_the_manual_warns(slurm, pyxis):
    command = ("srun", f"--task-prolog={slurm.directory}/scripts/task-prolog", "echo", "ran")
    assert slurm.run(*command) == "ran"
    with pytest.raises(AssertionError, match="task-prolog failed"):
        slurm.run(*command, env=pyxis)


@pytest.mark.parametrize(
    ("image_sets", "expected"), [("", BOOTSTRAP), ("/image/code", "/image/code")]
)
def test_an_apptainer_image_keeps_its_own_python_path(slurm, tmp_path, image_sets, expected):
    for name in ("usr", "etc", "tmp", "var/tmp", "proc", "sys", "dev", ".singularity.d/env"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (tmp_path / name).symlink_to(f"usr/{name}")
    if image_sets:  # As Apptainer writes a Dockerfile's ENV.
        (tmp_path / ".singularity.d/env/10-docker2singularity.sh").write_text(
            f'export PYTHONPATH="${{PYTHONPATH:-"{image_sets}"}}"\n'
        )
    step = ["srun", f"--task-prolog={SCRIPTS}/task-prolog", require_program("apptainer")]
    step += ["exec", "--no-privs", "--bind=/usr", tmp_path, "printenv", "PYTHONPATH"]
    assert slurm.run("env", "--unset=PYTHONPATH", *step) == expected


def test_the_task_prolog_survives_a_jobs_shell_options(slurm):
    """Where /bin/sh is bash, as on Red Hat, a job's `export SHELLOPTS` reaches the script."""
    shell = ("env", "--unset=PYTHONPATH", "SHELLOPTS=errexit:nounset", "bash", "--posix")
    assert slurm.run(*shell, SCRIPTS / "task-prolog") == f"export PYTHONPATH={BOOTSTRAP}"
