"""Every metric, in the order of a scrape and of the manual."""

from typing import Any

from underrun.metrics import gpus, jobs, node
from underrun.metrics.model import Group

CATALOGUE: dict[str, tuple[Group[Any], ...]] = {
    "GPUs": (gpus.GPU, gpus.GPU_INFO),
    "MIG instances": (gpus.MIG, gpus.MIG_INFO),
    "Host": (node.HOST,),
    "Jobs": (jobs.JOB_INFO, jobs.JOB_GPU, jobs.JOB),
    "Processes": (jobs.PROGRESS, jobs.USAGE),
    "Daemon": (node.SOURCE, node.DAEMON, node.BUILD),
}
