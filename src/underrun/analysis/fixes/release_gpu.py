"""Give back a GPU that has nothing to do."""

_SERVER = "Send it more requests, run fewer replicas, or give it a MIG slice or a smaller GPU."
ADVICE = {
    "idle.prompt": "Shut the kernel or shell down when you are done, to give its GPU back.",
    "idle.no_requests": f"Check that requests reach it. {_SERVER}",
    "idle.few_requests": _SERVER,
}
