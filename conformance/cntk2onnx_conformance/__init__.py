"""Evidence that an ONNX file computes what CNTK did.

This file imports nothing, so that `recorder` can be loaded by the old Pythons that CNTK runs on.
"""
