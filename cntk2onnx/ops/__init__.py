"""CNTK's ops, each one plain function over core primitives. Shapes, gradients and use inside loops follow from that."""
