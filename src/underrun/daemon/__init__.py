"""Wires the parts together. One asyncio loop owns all of the state."""
