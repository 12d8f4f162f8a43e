import numpy as np
import pytest

from cntk2onnx import GraphError, convert
from cntk2onnx.graph.model import FREE
from tests.plain_graphs import fed
from tests.window_graphs import AVERAGE, MAX, counting, evaluate, pooling, unpooling

# Of -1 ... -5.
POOLS = {
    "padding is no maximum": (MAX, 3, 2, {"padding": [True]}, [-1, -2, -4]),
    "average of the real cells": (AVERAGE, 3, 2, {"padding": [True]}, [-1.5, -3, -4.5]),
    "average of the window": (AVERAGE, 3, 2, {"padding": [True], "includePad": True}, [-1, -3, -3]),
    "cells skipped at both ends": (MAX, 1, 5, {"padding": [True]}, [-3]),
    "rounded down": (MAX, 2, 2, {}, [-1, -3]),
    "rounded up": (AVERAGE, 2, 2, {"ceilOutDim": True}, [-1.5, -3.5, -5]),
    "overhang counted": (AVERAGE, 2, 2, {"ceilOutDim": True, "includePad": True}, [-1.5, -3.5, -2.5]),
    "empty maximum": (MAX, 1, 3, {"ceilOutDim": True}, [-1, -4, 0]),
    "empty average": (AVERAGE, 1, 3, {"ceilOutDim": True}, [-1, -4, 0]),
    "explicit padding": (AVERAGE, 3, 3, {"lowerPad": (1,)}, [-1.5, -4]),
}


@pytest.mark.parametrize("length", [5, FREE])
@pytest.mark.parametrize("name", POOLS)
def test_windows_at_the_edges(name, length):
    kind, size, stride, attributes, expected = POOLS[name]
    y = pooling(fed("x", (length,)), kind, (size,), (stride,), **attributes)
    np.testing.assert_allclose(evaluate(y, x=-counting(1, 5)), [expected], rtol=1e-6)


def test_a_short_setting_repeats_over_the_window_and_spares_the_other_axes():
    x = counting(2, 2, 3, 4, 6)
    y = pooling(fed("x", x.shape[1:]), MAX, (2, 2), (2,))
    np.testing.assert_array_equal(evaluate(y, x=x), x[..., 1::2, 1::2])


def test_pooling_along_the_channels():
    x = counting(2, 4, 3, 2)
    np.testing.assert_array_equal(evaluate(pooling(fed("x", x.shape[1:]), MAX, (2, 1, 1), (2, 1, 1)), x=x), x[:, 1::2])


@pytest.mark.parametrize(("kind", "reduce"), [(MAX, np.max), (AVERAGE, np.mean)])
def test_an_unknown_window_covers_an_image_of_any_size(kind, reduce):
    x, y = counting(2, 3, 4, 5), pooling(fed("x", (3, FREE, FREE)), kind, (-2,))
    np.testing.assert_allclose(evaluate(y, x=x), reduce(x, (2, 3), keepdims=True), rtol=1e-6)


def test_unpooling_overwrites_where_windows_share_their_maximum():
    y = unpooling(fed("pooled", (1, 3)), fed("x", (1, 5)), (3,))
    result = evaluate(y, pooled=np.float32([[[10, 20, 30]]]), x=np.float32([[[0, 7, 1, 1, 1]]]))
    assert result.tolist() == [[[0, 20, 30, 0, 0]]]


def test_unpooling_needs_the_pooled_shape():
    with pytest.raises(GraphError, match=r"pooling gives the shape \(1, 3\), not \(1, 4\)"):
        convert(unpooling(fed("pooled", (1, 4)), fed("x", (1, 5)), (3,)).owner)
