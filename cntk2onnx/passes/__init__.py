"""Whole-graph passes over the core. All but `tails` only make a graph faster."""
