"""The names of CNTK's C++ bindings that scripts use. The classes are the same ones as in the rest of the package."""

# ruff: noqa: F401

from __future__ import annotations

import os
from typing import Any

from cntk._building.function import Function
from cntk._building.seeds import AUTOMATIC_SEED, is_random_seed_fixed, reset_random_seed, set_fixed_random_seed
from cntk.axis import Axis
from cntk.core import MinibatchData, NDArrayView, Value
from cntk.debugging.debug import save_as_legacy_model, set_checked_mode, set_computation_network_trace_level
from cntk.device import DeviceDescriptor, DeviceKind
from cntk.eval import Evaluator
from cntk.io.config import MinibatchSourceConfig, create_composite_minibatch_source, to_dictionary
from cntk.learners.by_graph import universal_learner
from cntk.learners.learner import Learner
from cntk.learners.schedules import Schedule
from cntk.logging import ProgressWriter, get_trace_level, set_trace_level
from cntk.ops import AVG_POOLING, MAX_POOLING
from cntk.train.trainer import Trainer
from cntk.variables import DATA_TYPES, Constant, FreeDimension, InferredDimension, Parameter, Variable
from cntk2onnx.execution import settings

Dictionary = dict
minibatch_size_schedule = training_double_parameter_schedule = Schedule
DeviceKind_CPU, DeviceKind_GPU = DeviceKind.CPU, DeviceKind.GPU
DataType_Unknown, DataType_Float, DataType_Double, _, DataType_Float16 = range(len(DATA_TYPES))
PoolingType_Max, PoolingType_Average = MAX_POOLING, AVG_POOLING
sentinel_value_for_auto_select_random_seed = AUTOMATIC_SEED


def constant_initializer(value: float = 0.0) -> float:
    """A parameter takes a number as its `init` directly."""
    return float(value)


def DictionaryValue(value: Any) -> Any:
    """The options of a deserializer are plain Python values."""
    return value


def allow_renaming_functions() -> None:
    """Lets a script change the name of a function that already has one."""
    Function.allows_renaming = True


def set_max_num_cputhreads(count: int) -> None:
    """Limits the threads that one evaluation or training step uses."""
    settings.set_threads(count)


def get_max_num_cputhreads() -> int:
    return settings.current.threads or os.cpu_count() or 1


def force_deterministic_algorithms() -> None:
    """Asks ONNX Runtime for kernels that repeat their results exactly, as those of the CPU always do."""
    settings.set_deterministic(True)


def _without_effect(*args: object) -> None:
    """This switch was about CNTK's own logs or memory, and changed no result."""


always_allow_setting_default_device = enable_synchronous_gpukernel_execution = _without_effect
set_gpumemory_allocation_trace_level = set_math_lib_trace_level = _without_effect
enable_forward_values_sharing = disable_forward_values_sharing = _without_effect
enable_gradient_accumulation_optimization = disable_gradient_accumulation_optimization = _without_effect
enable_cpueval_optimization = disable_cpueval_optimization = _without_effect


def __getattr__(name: str) -> Any:
    raise AttributeError(f"cntk_py.{name} is part of CNTK's C++ bindings, which we do not have; use the names of cntk")
