"""Simulated agents, a process each, in jobs of eight: crowd.py SOCKET COUNT."""

import itertools
import os
import sys
import time

import fake_agent

path, count = sys.argv[1], int(sys.argv[2])
for number in range(count):
    if os.fork() == 0:
        time.sleep(number % 100 / 100)
        connection = fake_agent.connect(path, UNDERRUN_RUN_ID=f"{number // 8}")
        for second in itertools.count(1):
            fake_agent.report(connection, steps=10 * second, rank=number % 8, world_size=8)
            time.sleep(1)
os.wait()
