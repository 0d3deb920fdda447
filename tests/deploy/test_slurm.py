"""The shipped prolog, epilog and task prolog under a real Slurm."""

import os
import pwd
import shlex

import pytest
from deploy.slurm_cluster import Slurm
from harness import JOB_PYTHON, PROGRAMS, Daemon
from nvml_double import NvmlDouble
from support import require_program, wait_until

BOOTSTRAP = "/run/underrun/underrun.sock.d"
# Slurm's first GPU is /dev/nvidia1, which is NVML's third: no two ways of counting agree.
MINORS, SLURM_MINORS = [3, 0, 1, 2], [1, 2, 3]
NOBODY = pwd.getpwnam("nobody").pw_uid


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    double = NvmlDouble(tmp_path_factory.mktemp("nvml"), gpus=len(MINORS))
    for gpu, minor in enumerate(MINORS):
        double.set(gpu, minor_number=minor)
    return double


@pytest.fixture(scope="module")
def daemon(nvml):
    with Daemon(nvml.env) as running:
        yield running


@pytest.fixture(scope="module", params=["cgroup", "linuxproc"])
def cluster(daemon, request):
    with Slurm(daemon.socket.parent, SLURM_MINORS, request.param, task_prolog=True) as running:
        yield running


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.cancel_all()
    assert cluster.node_state() == "idle"


def test_an_unmodified_script_is_enrolled_attributed_and_captured(slurm, daemon, tmp_path):
    script = tmp_path / "train.sbatch"
    script.write_text(
        "#!/bin/sh\n#SBATCH --account=vision --array=7 --gres=gpu:1\n"
        f"srun {shlex.join([JOB_PYTHON, str(PROGRAMS / 'train.py')])}\n"
    )
    job_id = slurm.submit(script, env={"OMP_NUM_THREADS": "1"})
    wait_until(lambda: any(process["steps"] for process in daemon.processes()), "a step")
    owner = {"kind": "slurm", "user": "root", "account": "vision", "workload": f"{job_id}_7"}
    assert daemon.metric("underrun_job_info", job_id=job_id, **owner) == [1]

    capture = daemon.json("capture", "--job", job_id)
    assert (capture["state"], capture["job"]["id"]) == ("done", job_id)
    events = daemon.evidence(capture, "trace")["traceEvents"]
    assert any(event["name"].startswith("ProfilerStep#") for event in events)


def test_a_gpu_with_no_process_is_charged_to_the_job_that_holds_it(slurm, daemon, nvml):
    job_id = slurm.submit(f"--uid={NOBODY}", "--gres=gpu:2", "--wrap=sleep 300")

    def held():
        series = (daemon.metric("underrun_job_gpu_info", job_id=job_id, gpu=gpu) for gpu in "0123")
        return [gpu for gpu, found in enumerate(series) if found]

    wait_until(lambda: held() == [2, 3], "the allocation")
    assert daemon.metric("underrun_job_info", job_id=job_id, user="nobody") == [1]
    idle = "underrun_job_gpu_idle_seconds_total"
    wait_until(lambda: sum(daemon.metric(idle, job_id=job_id)) > 2, "idle seconds")
    explained = "underrun_job_gpu_explained_idle_seconds_total"
    assert sum(daemon.metric(explained, job_id=job_id, cause="unused")) > 0
    slurm.cancel_all()
    wait_until(lambda: not daemon.metric("underrun_job_info", job_id=job_id), "the job to vanish")


def test_a_process_with_no_agent_is_in_its_job_whatever_it_claims(slurm, daemon, nvml):
    job_id = slurm.submit(f"--uid={NOBODY}", "--wrap=echo $$; SLURM_JOB_ID=999 exec sleep 300")
    pid = int(wait_until(lambda: slurm.output(job_id), "the job"))
    nvml.set(1, processes=[pid])
    wait_until(lambda: daemon.metric("underrun_job_gpu_info", job_id=job_id, gpu="1"), "its GPU")
    nvml.set(1, processes=[])


@pytest.mark.parametrize("own", ["", "/my code:/lib\\n$HOME"])
def test_a_job_keeps_its_own_python_path(slurm, own):
    job_id = slurm.submit("--wrap=srun printenv PYTHONPATH", env={"PYTHONPATH": own})
    printed = wait_until(lambda: slurm.output(job_id), "the job")
    assert printed == f"{BOOTSTRAP}:{own}".rstrip(":") + "\n"


def test_the_prolog_never_runs_slurmd(slurm, daemon, tmp_path):
    copied, decoy = daemon.socket.parent / "slurm/gres", tmp_path / "slurmd"
    copied.unlink(missing_ok=True)
    decoy.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    decoy.chmod(0o755)
    slurm.run("mount", "--bind", decoy, require_program("slurmd"))
    try:
        assert slurm.run("srun", "--gres=gpu:1", "echo", "ran") == "ran"
        wait_until(copied.exists, "the prolog's copy of the settings")
    finally:
        slurm.run("umount", require_program("slurmd"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("broken", ["absent", "read-only", "redirected"])
def test_jobs_run_when_underrun_is_broken(slurm, broken, tmp_path):
    slurm.run("mount", "-t", "tmpfs", "tmpfs", "/run/underrun")
    damage = {
        "absent": ["mount", "-t", "tmpfs", "tmpfs", "/run"],
        "read-only": ["mount", "-o", "remount,ro", "/run/underrun"],
        "redirected": ["ln", "-s", tmp_path, "/run/underrun/slurm"],
    }
    try:
        slurm.run(*damage[broken])
        printed = slurm.run("srun", "--gres=gpu:1", "sh", "-c", "echo ran with [$PYTHONPATH]")
        slurm.cancel_all()
    finally:
        for mount in ["/run"] * (broken == "absent") + ["/run/underrun"]:
            slurm.run("umount", mount)
    assert printed == f"ran with [{os.environ.get('PYTHONPATH', '')}]"
    assert not list(tmp_path.iterdir())
