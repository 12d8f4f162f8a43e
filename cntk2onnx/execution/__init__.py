"""Runs a graph that is still in memory, for `Session`, `eval` and the trainer."""
