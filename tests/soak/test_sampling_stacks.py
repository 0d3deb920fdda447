"""A collection may begin while the agent's thread walks the training thread's stack."""

import subprocess
import sys

PROGRAM = """
import gc, sys, threading
from underrun.agent import stacks

class Garbage:
    def __del__(self):  # Any finalizer can lose the GIL. This one does so for certain.
        may_return.set()
        returned.wait()

def walk(allocations):
    waiting.wait()
    top = sys._current_frames()[threading.main_thread().ident]
    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    gc.set_threshold(gc.get_count()[0] + allocations)
    found.append([function for _, _, function in stacks.walk(top)])
    gc.set_threshold(10**6)
    gc.collect()

def inner(depth):
    return inner(depth - 1) if depth else waiting.set() or may_return.wait()

exec("def other(): " + "=".join(f"v{n}" for n in range(200)) + "=7.5; returned.set(); t.join()")
gc.set_threshold(10**6)
found = []
for allocations in range(1, 12):
    waiting, may_return, returned = (threading.Event() for _ in range(3))
    t = threading.Thread(target=walk, args=(allocations,))
    t.start()
    inner(5)
    other()
print([stack.count("inner") for stack in found])
"""


def test_a_stack_is_whole_though_its_thread_returns_during_a_collection():
    program = [sys.executable, "-c", PROGRAM]
    result = subprocess.run(program, capture_output=True, text=True, timeout=90)
    assert (result.returncode, result.stdout) == (0, f"{[6] * 11}\n"), result.stderr
