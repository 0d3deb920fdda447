import asyncio
import os
import subprocess

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support import wait_until

from underrun.errors import UnderrunError
from underrun.jobs import JobResolver, identify, owner_of

POD = "5f3c9e1a-0c5d-4e0b-9a53-7b1d2c3e4f50"
SLICE = f"kubepods-burstable-pod{POD.replace('-', '_')}.slice"
BOX = "ab" * 32
USER = "0::/user.slice/user-70001.slice/user@70001.service"


@pytest.mark.parametrize(
    ("cgroup", "owner"),
    [
        (f"0::/kubepods.slice/kubepods-burstable.slice/{SLICE}/crio-{BOX}.scope", f"pod:{POD}"),
        (f"0::/kubelet.slice/kubelet-{SLICE}/cri-containerd-{BOX}.scope", f"pod:{POD}"),
        (f"0::/system.slice/containerd.service/{SLICE}:cri-containerd:{BOX}", f"pod:{POD}"),
        (f"4:memory:/kubepods/besteffort/pod{POD}/{BOX}\n0::/", f"pod:{POD}"),
        (f"0::/../../pod{POD}/{BOX}", f"pod:{POD}"),
        (f"0::/kubepods/pod{'c' * 32}/{BOX}", f"pod:{'c' * 32}"),
        (f"0::/system.slice/docker-{BOX}.scope", f"container:{BOX}"),
        (f"3:cpu,cpuacct:/docker/{BOX}", f"container:{BOX}"),
        (f"0::/machine.slice/libpod-{BOX}.scope/container", f"container:{BOX}"),
        ("0::/lxc.payload.web/init.scope", "container:web"),
        (f"0::/docker/{BOX}/kubepods/pod{POD}", f"container:{BOX}"),
    ],
)
def test_root_in_a_pod_or_container_is_no_administrator(node, cgroup, owner):
    peer = node.peer(node.start(cgroup, uid=0))
    assert (peer.owner, peer.administrator) == (owner, False)


def test_root_and_the_daemons_user_are_administrators(node, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 998)
    peers = [node.peer(node.start(uid=uid)) for uid in (0, 998, 70001)]
    assert [peer.administrator for peer in peers] == [True, True, False]
    assert [peer.owner for peer in peers] == ["uid:0", "uid:998", "uid:70001"]


@pytest.mark.parametrize("own", ["0::/", f"0::/kubepods/pod{'d' * 32}/{'e' * 64}"])
def test_a_daemon_in_a_pod_obeys_its_own_container_and_the_host(node, own):
    node.run_daemon(own)
    assert node.peer(node.start(own, uid=0)).administrator
    assert node.peer(node.start("0::/../../../system.slice/ssh.service", uid=0)).administrator
    assert not node.peer(node.start(f"0::/../../pod{POD}/{BOX}", uid=0, depth=1)).administrator


@pytest.mark.parametrize("group", [SLICE, f"docker-{BOX}.scope", "slurmstepd.scope/job_7/step_0"])
def test_groups_that_a_user_names_themselves_prove_nothing(node, group):
    job = node.job(node.start(f"{USER}/{group}"))
    assert (job.owner, job.kind) == ("uid:70001", "process")


def test_a_users_own_pid_namespace_stays_theirs(node):
    assert node.peer(node.start(depth=1)).owner == "uid:70001"


def test_each_pid_namespace_of_root_is_an_owner_of_its_own(node):
    shell = node.start(uid=0)
    first, other = (node.start(uid=0, parent=shell, depth=1) for _ in range(2))
    child = node.start(uid=0, parent=first, depth=1)
    assert node.peer(child).owner == node.peer(first).owner != node.peer(other).owner
    assert not node.peer(child).may_see(node.job(shell))
    assert node.peer(shell).may_see(node.job(child))


def test_a_process_cannot_mislead_with_its_name(node):
    pid = node.start(name="a) S 1 (b")
    assert node.peer(pid).start_ticks == pid * 100


def test_a_peer_outside_the_daemons_pid_namespace_is_told_the_remedy():
    with pytest.raises(UnderrunError, match="hostPID"):
        identify(0, 0)


def test_a_process_that_is_gone_or_replaced_is_refused():
    with subprocess.Popen(["true"]) as child:
        pass
    with pytest.raises(UnderrunError, match="has exited"):
        owner_of(child.pid)
    with pytest.raises(UnderrunError, match="has exited"):
        identify(os.getpid(), os.geteuid() + 1)
    earlier = replace(owner_of(os.getpid()), start_ticks=0)
    with pytest.raises(UnderrunError, match="has exited"):
        asyncio.run(JobResolver().resolve(earlier, {}))


def test_a_real_pid_namespace_costs_the_daemons_user_its_rights():
    unshare = ["unshare", "--pid", "--fork", "--kill-child"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user may not make a PID namespace")
    assert identify(os.getpid(), os.geteuid()).administrator
    with subprocess.Popen([*unshare, "cat"], stdin=subprocess.PIPE) as outer:
        [inner] = wait_until(psutil.Process(outer.pid).children)
        peer = identify(inner.pid, os.geteuid())
    assert (peer.owner.partition(":")[0], peer.administrator) == ("container", False)


NAMES = ["..", SLICE, BOX, "slurm", "uid_1", "job_2", "slurmstepd.scope", "user@1.service", ""]


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.sampled_from(NAMES) | st.text(st.characters(codec="utf-8", exclude_characters="\n"))
    )
)
def test_nothing_that_a_container_does_below_its_group_changes_its_owner(node, names):
    pid = node.start("/".join([f"0::/docker/{'f' * 64}", *names]), uid=0)
    assert node.peer(pid).owner == f"container:{'f' * 64}"
