import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import Program
from support import require_program

from underrun.sampling.cgroups import Cgroups

CPU = Path("/sys/fs/cgroup/cpu")
V2 = {
    "job/cpu.max": "250000 100000",
    "job/cpu.stat": "usage_usec 9\nthrottled_usec 3000000",
    "job/memory.max": 1000,
    "job/memory.current": 900,
    "job/memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
    "job/step/cpu.max": "max 100000",
    "job/step/cpu.stat": "throttled_usec 0",
    "job/step/memory.max": "max",
    "job/step/cgroup.events": "populated 1\nfrozen 1",
}
V1 = {
    "cpu,cpuacct/job/cpu.cfs_quota_us": 250000,
    "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
    "cpu,cpuacct/job/cpu.stat": "throttled_time 3000000000",
    "cpu,cpuacct/job/step/cpu.cfs_quota_us": -1,
    "memory/job/memory.limit_in_bytes": 1000,
    "memory/job/memory.usage_in_bytes": 900,
    "memory/job/memory.stat": "total_active_file 100\ntotal_inactive_file 200",
    "memory/job/step/memory.limit_in_bytes": 9223372036854771712,
    "freezer/job/step/freezer.state": "FROZEN",
}


def mount(directory, version, top="/"):
    """Writes the groups' files, and gives the mountinfo under which `job` is `top`/job."""
    for name, content in (V1 if version == 1 else V2).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{content}\n")
    if version == 2:
        return f"30 25 0:26 {top} {directory} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
    return "".join(
        f"30 25 0:26 {top} {directory}/{names} ro,nosuid master:9 - cgroup cgroup rw,{names}\n"
        for names in ("cpu,cpuacct", "memory", "freezer")
    )


def readings(version, group, mountinfo):
    hierarchies = ["3:freezer", "2:memory", "1:cpu,cpuacct"] * (version == 1) + ["0:"]
    cgroups = Cgroups("".join(f"{name}:{group}\n" for name in hierarchies), mountinfo)
    limits = cgroups.cpu_quota(), cgroups.throttled_seconds(), cgroups.memory_headroom_bytes()
    return *limits, cgroups.frozen()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("top", "group"),
    [
        ("/", "/job/step"),
        ("/docker/ours", "/docker/ours/job/step"),
        ("/machine-a\\134x2db.scope", "/machine-a\\x2db.scope/job/step"),
        ("/../..", "/../../job/step"),
    ],
    ids=["host", "same container", "escaped name", "host's mount in a cgroup namespace"],
)
def test_limits_are_found_above_the_process(tmp_path, version, top, group):
    # Of the 900 bytes in use, 300 are cache, which gives way.
    assert readings(version, group, mount(tmp_path, version, top)) == (2.5, 3, 400, True)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("top", "group"),
    [("/docker/ours", "/job/step"), ("/job/st", "/job/step"), ("/", "/job/../job/step")],
)
def test_a_group_outside_the_mount_has_no_known_limits(tmp_path, version, top, group):
    assert readings(version, group, mount(tmp_path, version, top)) == (None, None, None, False)


@pytest.fixture
def cpu_groups():
    """Two real cgroups, of 0.5 and 0.25 cores."""
    if os.geteuid() or not os.access(CPU / "cpu.cfs_quota_us", os.W_OK):
        pytest.skip("needs root and cgroup v1")
    groups = [CPU / f"underrun-test-{os.getpid()}-{name}" for name in ("daemon", "job")]
    for group, quota_us in zip(groups, (50_000, 25_000), strict=True):
        group.mkdir()
        (group / "cpu.cfs_quota_us").write_text(str(quota_us))
    yield groups
    for group in groups:
        group.rmdir()


def test_a_daemon_in_a_container_gives_its_limits_only_to_jobs_in_there(cpu_groups, tmp_path):
    ours, theirs = cpu_groups
    sample = (
        "import sys; from underrun.sampling.processes import ProcessSampler\n"
        "print(*(ProcessSampler(int(pid)).sample().cpu_limit for pid in sys.argv[1:]))"
    )
    # As a container runtime does under cgroup v1.
    contain = [require_program("unshare"), "--mount", "sh", "-ec"]
    contain += ['mount --bind "$0" "${0%/*}"; exec "$@"', ours]
    with (
        Program(["sleep", "300"], tmp_path / "log") as inside,
        Program(["sleep", "300"], tmp_path / "log") as outside,
    ):
        (ours / "cgroup.procs").write_text(str(inside.pid))
        (theirs / "cgroup.procs").write_text(str(outside.pid))
        command = [sys.executable, "-c", sample, str(inside.pid), str(outside.pid)]
        on_host, contained = (
            [float(cores) for cores in subprocess.check_output([*prefix, *command]).split()]
            for prefix in ([], contain)
        )
    assert on_host == [0.5, 0.25]
    assert contained == [0.5, len(os.sched_getaffinity(0))]
