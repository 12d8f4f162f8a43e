"""User functions: Python code in a graph, and the equivalents that make such a graph plain ONNX."""

from cntk._user.function import UserFunction, output_variable, user_function
from cntk._user.registration import register_equivalent, register_udf_deserialize_callback, register_user_function

__all__ = [
    "UserFunction",
    "output_variable",
    "register_equivalent",
    "register_udf_deserialize_callback",
    "register_user_function",
    "user_function",
]
