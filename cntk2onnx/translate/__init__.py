"""From a CNTK graph to the core, and from the core to the interface of the exported file."""
