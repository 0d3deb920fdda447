"""Ranks findings and picks the verdict, for one process, for ranks and for nodes.

It reads only data, and its decisions are data. `wording` turns them into a `Verdict`.
"""
