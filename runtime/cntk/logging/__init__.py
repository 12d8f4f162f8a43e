"""Reporting on training, and looking at graphs."""

from cntk.logging import graph as graph
from cntk.logging import progress_print as progress_print
from cntk.logging.graph import depth_first_search, find_all_with_name, find_by_name, find_by_uid, get_node_outputs, plot
from cntk.logging.progress_print import ProgressPrinter, log_number_of_parameters
from cntk.logging.tensorboard import TensorBoardProgressWriter
from cntk.logging.trace import TraceLevel, get_trace_level, set_trace_level
from cntk.logging.writer import ProgressWriter, TrainingSummaryProgressCallback

__all__ = [
    "ProgressPrinter",
    "ProgressWriter",
    "TensorBoardProgressWriter",
    "TraceLevel",
    "TrainingSummaryProgressCallback",
    "depth_first_search",
    "find_all_with_name",
    "find_by_name",
    "find_by_uid",
    "get_node_outputs",
    "get_trace_level",
    "graph",
    "log_number_of_parameters",
    "plot",
    "progress_print",
    "set_trace_level",
]
