"""Steps without torch until SIGTERM, and prints its longest step."""

import select
import signal
import time

import underrun

stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
underrun.step(samples=8)
print("stepping")
longest_s = 0.0
while not stopping:
    began = time.perf_counter()
    select.select([], [], [], 0.05)  # `time.sleep` fails under libfaketime 0.9.10.
    underrun.step(samples=8)
    longest_s = max(longest_s, time.perf_counter() - began)
print(f"longest step {longest_s:.3f}")
