import asyncio

import pytest

from underrun.jobs import JobResolver, owner_of


class Node:
    """A made-up /proc, for the schedulers and runtimes that a test cannot run under."""

    def __init__(self, directory):
        self.proc = directory / "proc"
        self.prologs = directory / "slurm"
        self.checkpoint = directory / "checkpoint"
        self.prologs.mkdir(parents=True)
        (self.proc / "sys/kernel/random").mkdir(parents=True)
        (self.proc / "sys/kernel/random/boot_id").write_text(str(directory))
        self.last_pid = 1
        self.run_daemon("0::/system.slice/underrun.service")

    def run_daemon(self, cgroup):
        (self.proc / "self").unlink(missing_ok=True)
        (self.proc / "self").symlink_to(str(self.start(cgroup, uid=0)))

    def start(self, cgroup="0::/", uid=70001, parent=0, name="python", command=None, depth=0):
        pid = self.last_pid = self.last_pid + 1
        files = {
            "stat": f"{pid} ({name}) S {parent} {'0 ' * 17}{pid * 100}{' 0' * 30}\n",
            "status": f"Name:\t{name}\nUid:" + f"\t{uid}" * 4 + f"\nNSpid:\t{pid}" + "\t1" * depth,
            "cgroup": f"{cgroup}\n",
            "cmdline": "\0".join(command or [name, str(pid)]) + "\0",
        }
        (self.proc / str(pid)).mkdir()
        for file, text in files.items():
            (self.proc / str(pid) / file).write_text(text)
        return pid

    def peer(self, pid):
        return owner_of(pid, self.proc)

    def resolver(self, **options):
        return JobResolver(
            self.prologs, proc=self.proc, kubelet_checkpoint=self.checkpoint, **options
        )

    def job(self, pid, **claims):
        return asyncio.run(self.resolver().resolve(self.peer(pid), claims))


@pytest.fixture(autouse=True)
def outside_any_cluster(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "node")


@pytest.fixture
def other_node(tmp_path):
    return Node(tmp_path / "other")
