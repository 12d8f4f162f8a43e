"""Readers: they turn data files into minibatches."""

from cntk.core import MinibatchData

INFINITELY_REPEAT = 2**64 - 1
FULL_DATA_SWEEP = 2**64 - 2

__all__ = ["FULL_DATA_SWEEP", "INFINITELY_REPEAT", "MinibatchData"]
