"""Fine-tuning, under the names of `cntk.train`."""

from cntk.train.trainer import Trainer

__all__ = ["Trainer"]
