"""Fine-tuning, under the names of `cntk.train`."""

from cntk2onnx.train.trainer import Trainer

__all__ = ["Trainer"]
