"""From a CNTK graph to the core graph."""
