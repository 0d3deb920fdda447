"""Give the job more CPU."""

ADVICE = {
    "input.throttled": "More workers will not help. Raise the job's CPU limit.",
    "input.no_core": "More workers will not help. Give the job more cores.",
    "input.all_cores": "More workers will not help. Give the job more cores.",
    "cpu_shortage": "Raise the job's CPU limit or give it cores of its own, or run fewer threads, "
    "workers and other processes beside it.",
}
