"""Local rewrites that make a graph faster. Results are right with every rule off.

A rule takes a node, and a test for whether a node has only one reader. It returns a better node, or None.
"""
