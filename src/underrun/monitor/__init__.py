"""Watches a node's GPUs and jobs, and captures them, with no HTTP and no systemd.

One asyncio loop owns all of its state. `lifecycle.running` runs it inside any program.
"""
