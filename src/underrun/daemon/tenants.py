"""Who holds each GPU, registered or not, and the GPU time that each job has used and wasted."""

import contextlib
from collections import defaultdict

from underrun.daemon.node import Node
from underrun.daemon.registry import Registry
from underrun.errors import UnderrunError
from underrun.jobs import JobResolver, owner_of
from underrun.records.jobs import Job
from underrun.records.samples import GpuSample
from underrun.records.snapshot import IdleCause, JobAccount
from underrun.text import duration
from underrun.triggers.low_utilization import LowUtilizationTrigger

SURVEY_PERIOD_S = 10.0


class Tenants:
    def __init__(self, node: Node, registry: Registry, resolver: JobResolver) -> None:
        self.holders: dict[str, dict[str, Job]] = {}
        """By the GPU's UUID, then by the job's id."""
        self.accounts: dict[str, JobAccount] = {}
        self.strangers: dict[int, Job] = {}
        """The jobs of the processes that NVML lists and that are not registered."""
        self._node, self._registry, self._resolver = node, registry, resolver
        self._allocations: list[tuple[Job, int | str]] = []
        self._surveyed: set[int] = set()
        self._surveyed_at = float("-inf")

    async def survey(self, now: float) -> None:
        """Asks the kernel and the schedulers, for a new process or after a while."""
        listed = {p.pid for gpu in self._node.nvml.gpus for p in gpu.processes or ()}
        unknown = listed - self._registry.processes.keys()
        due = now - self._surveyed_at > SURVEY_PERIOD_S
        if unknown <= self._surveyed and not due:
            return
        self._surveyed, self._surveyed_at = unknown, now
        strangers = {}
        for pid in unknown:
            with contextlib.suppress(UnderrunError):  # It has exited, or /proc hides it.
                strangers[pid] = await self._resolver.resolve(owner_of(pid), {})
        self.strangers = strangers
        self._allocations = await self._resolver.allocations(self._node.nvml.gpus)
        for process in list(self._registry.processes.values()):
            if process.job.kind == "kubernetes" and process.job.workload is None:
                job = await self._resolver.resolve(process.peer, {})
                if job != process.job:
                    self._registry.move(process, job)

    def update(self, elapsed_s: float) -> None:
        self.holders = self._find_holders()
        live = {job_id for jobs in self.holders.values() for job_id in jobs}
        if self._node.nvml.gpus:  # Else nobody is known to have left.
            self.accounts = {id_: self.accounts.get(id_) or JobAccount(id_) for id_ in live}
        else:
            self.accounts = {i: a for i, a in self.accounts.items() if i in self._registry.jobs}
        for gpu in self._node.nvml.gpus:
            jobs = self.holders.get(gpu.uuid, {})
            for job_id in jobs:
                self._charge(job_id, elapsed_s / len(jobs), gpu)

    def unregistered_and_low(self, rule: LowUtilizationTrigger) -> list[tuple[int, str]]:
        """A pid on each GPU that stays low with no agent on it, and what to say of it."""
        watched = {uuid for p in self._registry.processes.values() for uuid in p.gpus}
        found = []
        for gpu in self._node.nvml.gpus:
            if not rule.enabled or not gpu.processes or gpu.uuid in watched:
                continue
            pid, history = gpu.processes[0].pid, self._node.gpu_history[gpu.uuid]
            since = history[-1].at - rule.for_s
            ratios = [point.utilization_ratio for point in history if point.at >= since]
            full = history[0].at <= since or len(history) == history.maxlen
            known = [ratio for ratio in ratios if ratio is not None]
            if full and len(known) == len(ratios) and sum(known) < rule.below * len(known):
                notice = (
                    f"GPU {gpu.index} has averaged {sum(known) / len(known):.0%} for "
                    f"{duration(rule.for_s)} under process {pid}, which is not registered. "
                    f"Start it with `underrun run --`, or see `underrun doctor --pid {pid}`."
                )
                found.append((pid, notice))
        return found

    def _find_holders(self) -> dict[str, dict[str, Job]]:
        node, registered = self._node, self._registry.processes
        holdings = [(p.job, uuid) for p in registered.values() for uuid in p.gpus]
        by_minor = {gpu.minor_number: gpu.uuid for gpu in node.nvml.gpus}
        for job, device in self._allocations:
            holdings.append((job, device if isinstance(device, str) else by_minor.get(device, "")))
        holders: defaultdict[str, dict[str, Job]] = defaultdict(dict)
        for job, uuid in holdings:
            if gpu := node.gpu(uuid):
                holders[gpu.uuid].setdefault(job.id, job)
        for gpu in node.nvml.gpus:
            for listed in gpu.processes or ():
                if listed.pid not in registered and (stranger := self.strangers.get(listed.pid)):
                    holders[gpu.uuid].setdefault(stranger.id, stranger)
        return dict(holders)

    def _charge(self, job_id: str, held_s: float, gpu: GpuSample) -> None:
        account = self.accounts[job_id]
        idle_s, by_cause = account.idle_gpu_seconds, account.idle_by_cause_gpu_seconds
        if gpu.utilization_ratio is not None:
            wasted_s = held_s * (1 - gpu.utilization_ratio)
            idle_s = (idle_s or 0.0) + wasted_s
            if cause := self._cause(job_id, gpu):
                by_cause = {**by_cause, cause: by_cause.get(cause, 0.0) + wasted_s}
        self.accounts[job_id] = JobAccount(
            job_id, account.allocated_gpu_seconds + held_s, idle_s, by_cause
        )

    def _cause(self, job_id: str, gpu: GpuSample) -> IdleCause | None:
        local = self._registry.jobs.get(job_id)
        # In a container, NVML may list none of the processes that are there.
        uses_it = local and any(gpu.uuid in process.gpus for process in local.processes)
        if gpu.processes == () and not gpu.utilization_ratio and not uses_it:
            return "unused"
        return local.cause if local else None
