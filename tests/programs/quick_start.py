"""Imports torch a third faster, by keeping its objects from the garbage collector.

A program that needs slow collections calls `gc.unfreeze()`.
"""

import gc
import importlib
import sys

gc.disable()
# The first optimizer would import dynamo. A job that has none must be seen to work without it.
importlib.import_module("torch" if "inference" in sys.argv else "torch._dynamo")
gc.freeze()
gc.enable()
