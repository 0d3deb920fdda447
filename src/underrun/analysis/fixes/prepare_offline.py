"""Do the preparation before the job has a GPU."""

ADVICE = {"host.before_steps": "Do that work once, in a job without a GPU, and save its result."}
