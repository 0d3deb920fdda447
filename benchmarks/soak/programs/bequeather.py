"""Registers, and leaves its connection with a child, which reports on or stays silent."""

import contextlib
import os
import select
import sys
import time

import fake_agent

connection = fake_agent.connect(sys.argv[1])
fake_agent.report(connection)
if os.fork():
    time.sleep(600)
os.setsid()  # A pid is not free while it names a group or a session.
print("forked")
with contextlib.suppress(OSError):
    while not select.select([connection.socket], [], [], 0.5)[0]:
        if sys.argv[2] == "reporting":
            fake_agent.report(connection)
