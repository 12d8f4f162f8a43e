"""Whole-graph passes over the core. `tails` and `offsets` keep digits, and the others only make a graph faster."""
