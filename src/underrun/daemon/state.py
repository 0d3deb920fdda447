"""All that the daemon knows, and its cycle."""

import asyncio
import logging
import time
from typing import NoReturn

from underrun.daemon import heap
from underrun.daemon.captures import Captures
from underrun.daemon.causes import Causes
from underrun.daemon.episodes import Episodes
from underrun.daemon.node import Node
from underrun.daemon.registry import Registry
from underrun.daemon.storage import Storage
from underrun.daemon.tenants import Tenants
from underrun.jobs import JobResolver
from underrun.monitor.settings import Settings
from underrun.records.snapshot import ProcessSnapshot, Snapshot

log = logging.getLogger(__name__)

LONGEST_CYCLE_S = 1.0
PRUNE_PERIOD_S = 60.0
DISK_PROBE_PERIOD_S = 5.0
USAGE_PERIODS_S = (1.0, 5.0)
"""The bounds on how often a process's CPU and memory are read."""


class State:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.settings_error: str | None = None
        """Why the settings in force are not those of the file."""
        self.socket_error: str | None = None
        """Why the socket or the published agent is missing, and cannot be put back."""
        self.socket_is_bound = False
        self.listen = ""
        self.refusals = 0
        self.cycled_at: float | None = None
        """On the monotonic clock."""
        self.storage = Storage(settings.data_dir, settings.data_dir_timeout_s)
        self.registry = Registry()
        self.resolver = JobResolver(settings.socket.parent / "slurm")
        self.node = Node(settings, self.registry)
        self.tenants = Tenants(self.node, self.registry, self.resolver)
        self.captures = Captures(lambda: self.settings, self.node, self.storage)
        self.causes = Causes(lambda: self.settings, self.registry, self.storage)
        self.captures.listeners.append(self.causes.take_capture)
        self.episodes = Episodes(lambda: self.settings, self.captures, self.causes, self.storage)
        self._host_sampled_at = float("-inf")
        self._noticed: set[int] = set()

    def configure(self, settings: Settings) -> None:
        self.settings, self.settings_error = settings, None
        self.node.nvml.configure(settings.sampling.interval_s, settings.sampling.timeout_s)
        self.storage.thread.timeout_s = settings.data_dir_timeout_s

    async def keep_cycling(self) -> NoReturn:
        while True:
            period_s = min(self.settings.sampling.interval_s, LONGEST_CYCLE_S)
            now = time.monotonic()
            # A daemon that was itself held up knows nothing of that time.
            elapsed_s = min(now - (self.cycled_at or now), period_s + LONGEST_CYCLE_S)
            try:
                self._cycle(now, elapsed_s)
            except Exception:
                log.exception("A cycle met a bug")
            self.cycled_at = now
            await asyncio.sleep(max(now + period_s - time.monotonic(), 0.001))

    async def keep_surveying(self) -> NoReturn:
        """It may wait for an API server, and so stays out of the cycle."""
        while True:
            try:
                await self.tenants.survey(time.monotonic())
            except Exception:
                log.exception("A survey met a bug")
            await asyncio.sleep(LONGEST_CYCLE_S)

    async def keep_house(self) -> NoReturn:
        """Applies retention, and between prunings checks that the disk still answers."""
        pruned_at, applied = float("-inf"), None
        while True:
            now, retention = time.monotonic(), self.settings.retention
            period_s = min(PRUNE_PERIOD_S, retention.max_age_s / 2)
            if now - pruned_at > period_s or retention != applied:
                pruned_at, applied = now, retention
                await self.storage.prune(retention)
                heap.give_back()
            else:
                await self.storage.measure_free_space()
            timeout_s = self.settings.data_dir_timeout_s
            await asyncio.sleep(min(DISK_PROBE_PERIOD_S, timeout_s / 2, period_s))

    def snapshot(self) -> Snapshot:
        holders, registry, captures = self.tenants.holders, self.registry, self.captures
        jobs = {job.id: job for on_gpu in holders.values() for job in on_gpu.values()}
        jobs.update((job_id, local.job) for job_id, local in registry.jobs.items())
        return Snapshot(
            sources=self.node.sources,
            driver_version=self.node.nvml.driver_version,
            paused=self.node.nvml.paused,
            gpus=self.node.nvml.gpus,
            host=self.node.host,
            jobs=tuple(jobs.values()),
            job_gpus=tuple((job_id, uuid) for uuid, held in holders.items() for job_id in held),
            accounts=tuple(self.tenants.accounts.values()),
            processes=tuple(
                ProcessSnapshot(job_id, rank, process.current_progress(), process.usage)
                for job_id, local in registry.jobs.items()
                for rank, process in local.by_rank()
            ),
            firings=self.episodes.firings,
            captures=captures.done,
            failed_captures=captures.failed,
            verdicts=captures.verdicts,
            capture_pause_seconds=captures.pause_s,
            refusals=self.refusals,
            store_bytes=self.storage.size_bytes,
            store_up=self.storage.thread.hang is None,
            settings_ok=self.settings_error is None,
            last_cycle_at=self.cycled_at and time.time() - (time.monotonic() - self.cycled_at),
        )

    async def close(self) -> None:
        await self.captures.close()
        await self.resolver.close()
        await self.storage.close()

    def _cycle(self, now: float, elapsed_s: float) -> None:
        rules = self.settings.triggers
        if now - self._host_sampled_at > self.settings.sampling.interval_s * 0.9:
            self._host_sampled_at = now
            self.node.sample_host()
        shortest_s, longest_s = USAGE_PERIODS_S
        wanted_s = min(rules.memory_growth.for_s / 30, rules.slowdown.for_s / 6)
        usage_period_s = min(max(wanted_s, shortest_s), longest_s)
        for process in list(self.registry.processes.values()):
            if not process.uploading:
                process.silent_s += elapsed_s
            if now - process.sampled_at > usage_period_s * 0.9:
                self.node.sample_process(process, now, rules)
                if process.usage is None:  # A child may keep its socket open.
                    self.registry.remove(process)
        self.tenants.update(elapsed_s)
        for local in list(self.registry.jobs.values()):
            self.episodes.review(local)
        notices = dict(self.tenants.unregistered_and_low(rules.low_utilization))
        for pid in notices.keys() - self._noticed:
            log.warning("%s", notices[pid])
        self._noticed = notices.keys() | (self._noticed & self.tenants.strangers.keys())
