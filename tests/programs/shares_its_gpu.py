"""Its steps take three times as long after SIGUSR1, as if its kernels waited for their turn."""

import os
import subprocess
import time

import loop


def wait_for_the_gpu(_):
    time.sleep(0.15 if "fault" in loop.flags else 0.05)


with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={}) as helper:
    print("pids", os.getpid(), helper.pid, "ready", flush=True)
    loop.train(wait_for_the_gpu, pace_s=0)
