"""The metrics of jobs and their processes."""

from collections.abc import Iterator

from underrun.metrics.model import Group, Histogram, Metric, info
from underrun.protocol import PHASES, STEP_BUCKETS_S
from underrun.records.samples import ProcessUsage
from underrun.records.snapshot import JobAccount, Progress, Snapshot


def _job_gpus(snapshot: Snapshot) -> Iterator[tuple[tuple[object, ...], None]]:
    gpus = {gpu.uuid: gpu for gpu in snapshot.gpus}
    parents = {instance.uuid: gpu for gpu in snapshot.gpus for instance in gpu.mig_instances}
    for job_id, uuid in snapshot.job_gpus:
        if gpu := gpus.get(uuid) or parents.get(uuid):
            yield (job_id, gpu.index, gpu.uuid), None


def _step_histogram(progress: Progress) -> Histogram | None:
    size = len(STEP_BUCKETS_S) + 1
    counts = progress.step_buckets or (0,) * size
    return Histogram(STEP_BUCKETS_S, counts, progress.step_seconds) if len(counts) == size else None


# fmt: off
JOB_INFO: Group[None] = Group(
    ("job_id", "kind", "user", "account", "job_namespace", "workload"),
    lambda s: (((j.id, j.kind, j.user, j.account, j.namespace, j.workload), None) for j in s.jobs),
    (info("underrun_job_info", "Whose the job is. Labels that are unknown are left out."),),
)

JOB_GPU: Group[None] = Group(
    ("job_id", "gpu", "uuid"),
    _job_gpus,
    (info("underrun_job_gpu_info", "A GPU that the job holds, alone or with others."),),
)

JOB: Group[JobAccount] = Group(
    ("job_id",),
    lambda s: (((a.job_id,), a) for a in s.accounts),
    (
        Metric("underrun_job_gpu_allocated_seconds_total", lambda a: a.allocated_gpu_seconds,
               "GPU time that the job held on this node. A shared GPU is split evenly."),
        Metric("underrun_job_gpu_idle_seconds_total", lambda a: a.idle_gpu_seconds,
               "The part of the allocated time in which no kernel ran."),
        Metric("underrun_job_gpu_explained_idle_seconds_total",
               lambda a: a.idle_by_cause_gpu_seconds,
               "The part of the idle time whose cause is known: a verdict's, or `unused` for "
               "a GPU that is allocated and has no process.", by="cause"),
    ),
)

PROGRESS: Group[Progress] = Group(
    ("job_id", "rank"),
    lambda s: (((p.job_id, p.rank), p.progress) for p in s.processes),
    (
        Metric("underrun_process_steps_total", lambda p: p.steps,
               "Training steps finished."),
        Metric("underrun_process_step_duration_seconds", _step_histogram,
               "Time of a step, without evaluation passes.", type="histogram"),
        Metric("underrun_process_phase_seconds_total",
               lambda p: {phase: p.phase_seconds.get(phase, 0) for phase in PHASES},
               f"Time spent in each phase: {', '.join(PHASES)}.", by="phase"),
        Metric("underrun_process_samples_total", lambda p: p.samples,
               "Training samples handled."),
        Metric("underrun_process_stalled_seconds", lambda p: p.stalled_s,
               "Time since the last sign of progress, in a step, an evaluation or a checkpoint."),
        Metric("underrun_process_evaluating", lambda p: p.evaluating,
               "Whether the process is in an evaluation pass."),
        Metric("underrun_process_gpu_allocated_bytes", lambda p: p.gpu_allocated_bytes,
               "GPU memory held by the process's live tensors."),
        Metric("underrun_process_gpu_reserved_bytes", lambda p: p.gpu_reserved_bytes,
               "GPU memory held by the process's allocator."),
    ),
)

USAGE: Group[ProcessUsage] = Group(
    ("job_id", "rank"),
    lambda s: (((p.job_id, p.rank), p.usage) for p in s.processes if p.usage),
    (
        Metric("underrun_process_cpu_seconds_total", lambda u: u.cpu_seconds,
               "CPU time of the process and its workers."),
        Metric("underrun_process_cpu_limit_cores", lambda u: u.cpu_limit,
               "Cores it may use: the lesser of its affinity and its cgroup's quota."),
        Metric("underrun_process_cpu_throttled_seconds_total", lambda u: u.throttled_seconds,
               "Time that its cgroup was held back by a CPU quota. Ranks may share a cgroup."),
        Metric("underrun_process_resident_bytes", lambda u: u.resident_bytes,
               "Resident memory of the process and its workers. Files and shared memory count"
               " once, but heap pages that forked workers still share count once for each."),
        Metric("underrun_process_memory_headroom_bytes", lambda u: u.memory_headroom_bytes,
               "Memory it can still take before its cgroup's limit or the host's runs out."),
        Metric("underrun_process_read_bytes_total", lambda u: u.read_bytes,
               "Read from storage by the process and its workers, where the daemon may see it."),
        Metric("underrun_process_written_bytes_total", lambda u: u.written_bytes,
               "Written to storage by the process and its workers, where the daemon may see it."),
        Metric("underrun_process_stopped", lambda u: u.stopped,
               "Whether a signal, a debugger or a frozen cgroup holds the process."),
        Metric("underrun_process_workers", lambda u: u.workers,
               "Its descendants, such as DataLoader workers."),
        Metric("underrun_process_worker_cpu_seconds_total", lambda u: u.worker_cpu_seconds,
               "CPU time of its workers."),
        Metric("underrun_process_worker_runqueue_seconds_total",
               lambda u: u.worker_runqueue_seconds,
               "Time that its workers were ready to run and had no CPU."),
        Metric("underrun_process_worker_io_wait_seconds_total", lambda u: u.worker_io_wait_seconds,
               "Time that its workers were blocked on disks. Needs `kernel.task_delayacct=1`."),
    ),
)
# fmt: on
