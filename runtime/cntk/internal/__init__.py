"""The helpers of `cntk.internal` that scripts import to write layers, learners and user functions of their own."""

from cntk.internal.sanitize import *  # noqa: F403
from cntk.internal.sanitize import _as_tuple as _as_tuple
from cntk.internal.swig_helper import map_if_possible as map_if_possible
from cntk.internal.swig_helper import typemap as typemap
