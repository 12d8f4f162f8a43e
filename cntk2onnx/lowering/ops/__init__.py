"""What CNTK's ops compute, each as one function over core primitives. Shapes, gradients and loops follow from that."""
