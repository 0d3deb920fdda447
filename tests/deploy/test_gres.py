"""Slurm's GPU numbers, as worked out from what the prolog copies, beside slurmd's own account."""

import os
import stat
import subprocess

import pytest
from deploy.slurm_cluster import SCRIPTS
from support import require_program, wait_until

from underrun.errors import UnderrunError
from underrun.jobs.gres import numbered_devices
from underrun.records.samples import GpuSample

MINORS = [3, 10, 1, 2]
"""In NVML's order."""
GPUS = [GpuSample(index, f"GPU-{index}", minor_number=m) for index, m in enumerate(MINORS)]
HEAD = "ClusterName=Test\nSlurmctldHost=localhost\nGresTypes=gpu,nic\nSelectType=select/cons_tres\n"


class Node:
    """Runs programs as the node gpu07, with no network and a /run/underrun of their own."""

    def __init__(self, directory):
        if os.geteuid():
            pytest.skip("Slurm needs root")
        self.directory = directory
        (directory / "run").mkdir()
        for minor in MINORS:
            os.mknod(directory / f"nvidia{minor}", stat.S_IFCHR | 0o666, os.makedev(1, 3))

    def write(self, name, text):
        (self.directory / name).write_text(text.replace("/dev", str(self.directory)) + "\n")

    def run(self, *command):
        mounts = 'mount -t tmpfs tmpfs /run; mount --mkdir --bind "$0" /run/underrun; exec "$@"'
        isolated = [require_program("unshare"), "--mount", "--net", "sh", "-ec", mounts]
        variables = {
            "PATH": os.environ["PATH"],
            "SLURM_CONF": str(self.directory / "slurm.conf"),
            "SLURM_CLUSTER_NAME": "test",
            "SLURMD_NODENAME": "gpu07",
            "SLURM_JOB_ID": "42",
            "SLURM_JOB_GPUS": "0",
        }
        command = [*isolated, self.directory / "run", *command]
        result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=90)
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    def copied(self):
        assert self.run(SCRIPTS / "prolog") == ""
        wait_until((self.directory / "run/slurm/gres").exists, "the copy")
        return (self.directory / "run/slurm/gres").read_text()

    def configure(self, nodes, gres):
        self.write("slurm.conf", HEAD + (nodes if "\n" in nodes else f"NodeName=gpu07 {nodes}"))
        self.write("gres.conf", gres)

    def listed(self):
        listing = self.run(require_program("slurmd"), "-G", "-N", "gpu07")
        return numbered_devices(listing, ())


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


TWO_TYPES = "Name=gpu Type=a File=/dev/nvidia[1-2]\nName=gpu Type=B File=/dev/nvidia[3,10]"


@pytest.mark.parametrize(
    ("nodes", "gres", "expected"),
    [
        ("Gres=gpu:4", "Name=gpu File=/dev/nvidia[1-3,10]", [1, 2, 3, 10]),
        ("Gres=gpu:2", "Name=gpu File=/dev/nvidia3\nName=gpu File=/dev/nvidia1", [3, 1]),
        ("Gres=gpu:2", "Name=gpu File=/dev/nvidia[1-3]", [1, 2]),
        ("Gres=gpu", "Name=gpu File=/dev/nvidia2", [2]),
        ("Gres=gpu:b:2,gpu:a:2", TWO_TYPES, [3, 10, 1, 2]),
        ("Gres=gpu:b:no_consume:2", TWO_TYPES, [3, 10]),
        ("Gres=gpu:3", TWO_TYPES, [1, 2, 3]),
        ("Gres=nic:1,gpu:1", "Name=nic File=/dev/nvidia1\nName=gpu File=/dev/nvidia2", [2]),
        (
            "Gres=gpu:2",
            "Name=gpu MultipleFiles=/dev/nvidia1,/dev/nvidia2\nName=gpu File=/dev/nvidia3",
            [None, 3],
        ),
        (
            "NodeName=DEFAULT Gres=gpu:2\nNodeName=gpu[01-09]\nNodeName=gpu7 Gres=gpu:1",
            "AutoDetect=off\nNodeName=gpu7 Name=gpu File=/dev/nvidia1\n"
            "#Name=gpu File=/dev/nvidia10\n"
            'nodename=gpu[01,06-08] name=gpu \\\n  FILE="/dev/nvidia[2-3]" # File=/dev/nvidia1',
            [2, 3],
        ),
        (
            "Gres=gpu:1",
            "AutoDetect=nvml\nNodeName=gpu07 AutoDetect=off Name=gpu File=/dev/nvidia10",
            [10],
        ),
    ],
)
def test_files_are_numbered_as_slurmd_numbers_them(node, nodes, gres, expected):
    node.configure(nodes, gres)
    assert numbered_devices(node.copied(), GPUS) == node.listed() == expected


def test_included_files_count_and_other_settings_are_not_copied(node):
    node.configure("Include nodes.%c\nAccountingStoragePass=private", "include /dev/more # GPUs")
    node.write("nodes.test", "NodeName=gpu07 Gres=gpu:2")
    node.write("more", "Name=gpu File=/dev/nvidia[2-3]")
    copied = node.copied()
    assert numbered_devices(copied, GPUS) == node.listed() == [2, 3]
    assert "private" not in copied


@pytest.mark.parametrize(
    ("plugin", "nodes", "gres", "expected"),
    [
        ("nvml", "Gres=gpu:4", "", MINORS),
        ("nvml", "Gres=gpu:h100:4", "", MINORS),
        ("nvml", "Gres=gpu:3", "Name=gpu File=/dev/nvidia[1-3]", [3, 1, 2]),
        ("nvidia", "Gres=gpu:4", "", [1, 2, 3, 10]),
    ],
)
def test_detected_gpus_are_numbered_as_slurmd_numbers_them(node, plugin, nodes, gres, expected):
    node.configure(nodes, f"AutoDetect={plugin}\n{gres}")
    assert numbered_devices(node.copied(), GPUS) == expected

    # Debian's Slurm has neither plugin, but takes what one would report from this file.
    # The nvml plugin marks a GPU's own index with -1 among its links. The other gives no links.
    def links(index):
        marks = ",".join("-1" if other == index else "0" for other in range(len(MINORS)))
        return marks if plugin == "nvml" else "(null)"

    detected = (f"h100|1|0|{links(i)}|/dev/nvidia{minor}" for i, minor in enumerate(MINORS))
    node.write("fake_gpus.conf", "\n".join(detected))
    node.write("gres.conf", gres)
    assert node.listed() == expected


@pytest.mark.parametrize(
    ("nodes", "gres", "reason"),
    [
        ("Gres=gpu:3", "AutoDetect=nvml", "Slurm has 3 GPUs here, and the driver names 4"),
        ("Gres=gpu:5", "AutoDetect=nvml", "Slurm has 5 GPUs here, and the driver names 4"),
        ("Gres=gpu:4", "AutoDetect=rsmi", "AutoDetect=rsmi is not known"),
        ("Gres=gpu:2", "Name=gpu File=/dev/nvidia1", "fewer GPUs than slurm.conf"),
        ("NodeName=other Gres=gpu:4\n", "AutoDetect=nvml", "gives the node gpu07 no `Gres=gpu`"),
        ("Gres=gpu:1", "Include gone\nName=gpu File=/dev/nvidia1", "cannot read .*/gone"),
        ("Gres=gpu:1", "NodeName=gpu[7- Name=gpu File=/dev/nvidia1", "is not understood"),
    ],
)
def test_an_order_that_is_not_certain_is_unknown(node, nodes, gres, reason):
    node.configure(nodes, gres)
    with pytest.raises(UnderrunError, match=reason):
        numbered_devices(node.copied(), GPUS)


def test_detected_gpus_beside_mig_devices_are_unknown(node):
    node.configure("Gres=gpu:4", "AutoDetect=nvml")
    gpus = [*GPUS[:3], GpuSample(3, "GPU-3", minor_number=2, mig_enabled=True)]
    with pytest.raises(UnderrunError, match="MIG"):
        numbered_devices(node.copied(), gpus)


def test_the_prolog_does_not_wait_for_settings_that_hang(node):
    node.configure("Gres=gpu:1", "Include slow")
    os.mkfifo(node.directory / "slow")
    for _ in range(2):
        node.run(SCRIPTS / "prolog")
    assert not (node.directory / "run/slurm/gres").exists()
    node.write("slow", "Name=gpu File=/dev/nvidia3")
    wait_until((node.directory / "run/slurm/gres").exists, "the copy")
    assert numbered_devices((node.directory / "run/slurm/gres").read_text(), GPUS) == [3]
