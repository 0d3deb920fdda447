"""Puts each process in its job. What the kernel says outranks what the process claims."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path

from underrun.jobs.kubelet import CHECKPOINT, Kubelet
from underrun.jobs.kubernetes import ApiServer, Pods, in_cluster
from underrun.jobs.launchers import launched_job
from underrun.jobs.peers import locate
from underrun.jobs.proc import environment
from underrun.jobs.slurm import Slurm
from underrun.procfs import PROC
from underrun.protocol import CLAIMS
from underrun.records.jobs import Job, Peer
from underrun.records.samples import GpuSample


class JobResolver:
    """Finds jobs and their GPUs. It reads /proc and the user database in threads: both block."""

    def __init__(
        self,
        slurm_directory: Path | None = None,
        *,
        proc: Path = PROC,
        api_server: ApiServer | None = None,
        kubelet_checkpoint: Path = CHECKPOINT,
    ) -> None:
        self._proc = proc
        self._slurm = Slurm(proc, slurm_directory)
        self._kubelet = Kubelet(proc, kubelet_checkpoint)
        self._pods = Pods(api_server or in_cluster())

    async def resolve(self, peer: Peer, claims: Mapping[str, str]) -> Job:
        """The job's owner is always the peer's. Raises `UnderrunError` if the process is gone."""
        if peer.owner.startswith("pod:"):
            return await self._pods.job(peer.owner.removeprefix("pod:"))
        return await asyncio.to_thread(self._resolve_outside_pods, peer, claims)

    async def allocations(self, gpus: Sequence[GpuSample] = ()) -> list[tuple[Job, int | str]]:
        """The GPUs that schedulers gave to jobs, by minor number or UUID, in use or not.

        `gpus` are NVML's, in its order, by which Slurm may number them.
        """
        jobs, pods = await asyncio.to_thread(
            lambda: (self._slurm.allocations(gpus), self._kubelet.allocations())
        )
        return jobs + [(await self._pods.job(uid), device) for uid, device in pods]

    async def close(self) -> None:
        await self._pods.close()

    def _resolve_outside_pods(self, peer: Peer, claims: Mapping[str, str]) -> Job:
        process, place = locate(self._proc, peer.pid, peer.start_ticks)
        # Where we may read it, this gives a process the same job before and after it registers.
        variables = claims or environment(self._proc, peer.pid)
        claims = {name: variables[name] for name in CLAIMS if variables.get(name)}
        job = self._slurm.job(peer, process, place.slurm_job, claims)
        return job or launched_job(self._proc, peer, process, claims)
