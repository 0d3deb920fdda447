"""A real one-node Slurm with the shipped scripts, unchanged, and the manual's lines for them.

It has network and mount namespaces of its own: it listens on a loopback that nobody else sees,
and its /run/underrun is the directory of the daemon under test.
"""

import contextlib
import os
import re
import shutil
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import Program
from support import require_program, wait_until

SCRIPTS = Path(__file__).parents[2] / "deploy/slurm"
MANUAL = Path(__file__).parents[2] / "docs/deploy/slurm.md"
FREEZER = Path("/sys/fs/cgroup/freezer")
# Slurm refuses a host whose only address is 127.0.0.1.
NAMESPACES = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo
mount -t tmpfs tmpfs /run && mkdir /run/underrun && mount --bind "$0" /run/underrun
mount --bind "$1/hosts" /etc/hosts && echo ready && exec sleep infinity
"""
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=1
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:{gpus}
PartitionName=all Nodes=node Default=YES
"""


class Slurm(contextlib.ExitStack):
    """`minors` are those of its GPUs. `tracking` is `cgroup` or `linuxproc`."""

    def __init__(self, run_directory, minors, tracking, task_prolog=False):
        for program in ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter"):
            require_program(program)
        if os.geteuid():
            pytest.skip("Slurm needs root")
        if tracking == "cgroup" and not FREEZER.is_dir():
            pytest.skip("Slurm's cgroup v2 plugin needs systemd, and there is no cgroup v1")
        super().__init__()
        self._run_directory, self._minors, self._tracking = run_directory, minors, tracking
        self._task_prolog = task_prolog

    def __enter__(self):
        try:
            self._configure()
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def run(self, *command, env=None):
        result = subprocess.run(
            [*self._inside, *map(str, command)],
            env={**os.environ, **self._env, **(env or {})},
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def submit(self, *arguments, env=None):
        """Gives the job's id. `output` gives what it prints."""
        output = f"--output={self.directory}/output/%j"
        return self.run("sbatch", "--parsable", "--chdir=/", output, *arguments, env=env)

    def output(self, job_id):
        with contextlib.suppress(FileNotFoundError):
            return (self.directory / "output" / job_id).read_text()
        return ""

    def cancel_all(self):
        self.run("scancel", "--partition=all")
        wait_until(lambda: not self.run("squeue", "--noheader"), "the jobs to end")

    def node_state(self):
        return self.run("sinfo", "--noheader", "--format=%t")

    def _configure(self):
        # pytest's own directories are closed to other users.
        directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.directory, host = directory, socket.gethostname().partition(".")[0]
        directory.chmod(0o755)
        for name in ("state", "spool", "output"):
            (directory / name).mkdir()
        (directory / "output").chmod(0o1777)
        shutil.copytree(SCRIPTS, directory / "scripts")
        for minor in self._minors:  # Stand-ins with the numbers of /dev/null.
            os.mknod(directory / f"nvidia{minor}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        required, task_prolog = re.findall(r"```ini\n(.*?)```", MANUAL.read_text(), re.DOTALL)
        ours = required + task_prolog * self._task_prolog
        files = {
            "hosts": f"127.0.0.1 localhost {host} {socket.gethostname()}\n",
            "slurm.conf": SLURM_CONF.format(
                host=host, directory=directory, tracking=self._tracking, gpus=len(self._minors)
            )
            + ours.replace("/opt/underrun/slurm", f"{directory}/scripts"),
            "gres.conf": f"Name=gpu File={directory}/nvidia{self._minors}\n".replace(", ", ","),
            "cgroup.conf": "CgroupPlugin=cgroup/v1\n",
            "munge.key": os.urandom(32).hex(),
        }
        for name, text in files.items():
            (directory / name).write_text(text)
        (directory / "munge.key").chmod(0o600)
        self._env = {"SLURM_CONF": str(directory / "slurm.conf")}

    def _start(self):
        directory = self.directory
        command = ["unshare", "--net", "--mount", "sh", "-ec", NAMESPACES]
        holder = Program([*command, self._run_directory, directory], directory / "holder.log")
        self.enter_context(holder).wait_for("ready")
        if self._tracking == "cgroup":
            self.callback(_remove_cgroups)
        self._inside = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
        names = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={directory}/munge.{suffix}" for flag, suffix in names.items()]
        self._serve("munged", "--foreground", "--force", *flags)
        wait_until((directory / "munge.socket").exists, "munged")
        servers = [self._serve("slurmctld", "-D"), self._serve("slurmd", "-D", "-N", "node")]

        def is_up():
            assert all(s.process.poll() is None for s in servers), [s.output for s in servers]
            return self.node_state() == "idle"

        wait_until(is_up, "Slurm")
        self.callback(self.cancel_all)

    def _serve(self, name, *arguments):
        command = [*self._inside, name, *arguments]
        return self.enter_context(Program(command, self.directory / f"{name}.log", self._env))


def _remove_cgroups():
    for path, _, _ in os.walk(FREEZER / "slurm_node", topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(path)
