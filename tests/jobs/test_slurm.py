import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from underrun.jobs.gres import numbered_devices
from underrun.records.jobs import Job
from underrun.records.samples import GpuSample

V2 = "0::/system.slice/slurmstepd.scope"
UUID = "GPU-5f3c9e1a-0c5d-4e0b-9a53-7b1d2c3e4f50"


def prolog(node, name, text, mode=0o644):
    (node.prologs / name).write_text(text)
    (node.prologs / name).chmod(mode)


@pytest.mark.parametrize(
    "cgroup",
    [
        "6:freezer:/slurm/uid_70001/job_42/step_0\n0::/system.slice/slurmd.service",
        "6:freezer:/slurm_node1/uid_70001/job_42/step_batch",
        f"{V2}/job_42/step_0/user/task_0",
        "0::/system.slice/node1_slurmstepd.scope/job_42/step_extern/user/task_0",
        f"{V2}/job_42/step_0/user/{'ab' * 32}",
    ],
)
def test_the_cgroup_outranks_every_claim(node, cgroup):
    claims = {"SLURM_JOB_ID": "7", "SLURM_JOB_USER": "root", "SLURM_JOB_ACCOUNT": "theirs"}
    job = node.job(node.start(cgroup), **claims, UNDERRUN_RUN_ID="a1")
    assert job == Job("42", "slurm", "uid:70001", user="uid70001")


def test_an_array_task_names_its_array_and_the_prolog_outranks_its_account(node):
    pid = node.start(f"{V2}/job_42/step_0")
    claims = {"SLURM_ARRAY_JOB_ID": "40", "SLURM_ARRAY_TASK_ID": "0", "SLURM_JOB_ACCOUNT": "a"}
    job = node.job(pid, **claims)
    assert (job.id, job.workload, job.account) == ("42", "40_0", "a")
    prolog(node, "42", "SLURM_JOB_UID=70001\nSLURM_JOB_ACCOUNT=b\n")
    assert node.job(pid, **claims).account == "b"


@pytest.mark.parametrize(("uid", "expected"), [(0, "42"), (70001, "s5K1KKYAYG5D00")])
def test_an_opaque_id_gets_its_number_from_roots_step_daemon(node, uid, expected):
    stepd = node.start(uid=uid, name="slurmstepd", command=["slurmstepd: [42.batch]"])
    pid = node.start(f"{V2}/s5K1KKYAYG5D00/step_batch/user/task_0", parent=node.start(parent=stepd))
    assert node.job(pid, SLURM_JOB_ID="7").id == expected


def test_a_bare_claim_gets_the_plain_number_only_if_the_prolog_bears_it_out(node):
    prolog(node, "42", "SLURM_JOB_UID=70001\n")
    assert node.job(node.start(), SLURM_JOB_ID="42").id == "42"
    assert node.job(node.start(uid=70002), SLURM_JOB_ID="42").id == "42-uid70002"


def test_slurms_own_processes_are_in_no_job(node):
    assert node.job(node.start(f"{V2}/system", uid=0)).kind == "process"


def test_allocations_last_from_the_prolog_to_the_epilog(node):
    prolog(node, "42", f"SLURM_JOB_UID=70001\nGPUS=/dev/nvidia0, {UUID},3,/dev/nvidia0\nNEW=1")
    prolog(node, ".43.new", "SLURM_JOB_UID=70001\nGPUS=/dev/nvidia1")
    prolog(node, "44", "SLURM_JOB_UID=70001\nGPUS=/dev/nvidia2", mode=0o666)
    prolog(node, "45", "GPUS=/dev/nvidia3\n\0")
    job = node.job(node.start(f"{V2}/job_42/step_0"))
    assert asyncio.run(node.resolver().allocations()) == [(job, 0), (job, UUID)]
    (node.prologs / "42").unlink()
    assert asyncio.run(node.resolver().allocations()) == []


def test_the_list_that_the_first_releases_prolog_kept_is_understood(node):
    lines = [
        "Name=gpu Type=a100 Count=1 Index=3 ID=7696487 File=/dev/nvidia3 Cores=0-15 Links=-1,0",
        "Name=shard Type=(null) Count=8 Index=3 ID=1 File=/dev/nvidia3 (null)",
        "Name=gpu Type=1g Count=1 Index=9 ID=7 File=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap9",
        "Name=gpu Type=(null) Count=3 Index=1 ID=7696487 File=/dev/nvidia[1,6-7] (null)",
        "Name=gpu Type=(null) Count=2 Index=5 ID=7696487 File=/dev/nvidia4,/dev/nvidia5 (null)",
    ]
    prolog(node, "gres", "".join(f"slurmd: Gres {line}\n" for line in lines))
    prolog(node, "42", "SLURM_JOB_UID=70001\nGPUS=0,1,2,4,6,7")
    assert [device for _, device in asyncio.run(node.resolver().allocations())] == [3, 1, 7, 5]


def test_under_autodetect_a_job_holds_the_gpu_of_that_index_not_that_minor(node):
    prolog(node, "gres", "SLURMD_NODENAME=a\nAutoDetect=nvml\nNodeName=a Gres=gpu:8\n")
    prolog(node, "42", "SLURM_JOB_UID=70001\nGPUS=6")
    gpus = [GpuSample(index, f"GPU-{index}", minor_number=(index + 2) % 8) for index in range(8)]
    assert [device for _, device in asyncio.run(node.resolver().allocations(gpus))] == [0]


@pytest.mark.parametrize(
    ("gres", "reason"),
    [("", "The prolog has not copied"), ("SLURMD_NODENAME=a\n", "gives the node a no `Gres=gpu`")],
)
def test_unknown_gpus_are_explained_once(node, caplog, monkeypatch, gres, reason):
    monkeypatch.setattr("underrun.jobs.slurm.GRACE_S", 0)
    prolog(node, "gres", gres)
    prolog(node, "42", "SLURM_JOB_UID=70001\nGPUS=0,1")
    resolver = node.resolver()
    assert [asyncio.run(resolver.allocations()) for _ in range(4)] == [[]] * 4
    assert caplog.text.count(reason) == 1


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 3)), min_size=1, max_size=4)))
def test_ranges_of_devices_are_numbered_in_order(entries):
    listing, minors = "", []
    for spans in entries:
        listed = [low + offset for low, more in spans for offset in range(more + 1)]
        ranges = ",".join(f"{low}-{low + more}" if more else str(low) for low, more in spans)
        listing += f"Gres Name=gpu Type=a Count={len(listed)} File=/dev/nvidia[{ranges}] (null)\n"
        minors += listed
    assert numbered_devices(listing, ()) == minors
