"""Measuring a model on minibatches, under the names of `cntk.eval`."""

from cntk.eval import evaluator
from cntk.eval.evaluator import Evaluator

__all__ = ["Evaluator", "evaluator"]
