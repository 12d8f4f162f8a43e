"""Graphs built here give the values that real CNTK gave for the same code."""

import numpy as np
import pytest

import cntk2onnx as C
from tests import cntk_scripts

RECORDED = dict(np.load(cntk_scripts.RECORDED))
GRAPHS = cntk_scripts.graphs(C)


def assert_recorded(value, name):
    np.testing.assert_allclose(value, RECORDED[name], rtol=1e-4, atol=1e-5, err_msg=name, strict=True)


@pytest.mark.parametrize("name", GRAPHS)
def test_saved_graph_has_cntks_shapes_and_values(name, tmp_path):
    built = GRAPHS[name]()
    built.save(tmp_path / "model")
    loaded = C.load_model(tmp_path / "model")
    for i, value in enumerate(cntk_scripts.evaluate(loaded)):
        assert_recorded(value, f"{name} {i}")
        for output in (built.outputs[i], loaded.outputs[i]):
            sample = value.shape[bool(output.dynamic_axes) :]
            assert all(n in (m, C.FreeDimension) for n, m in zip(output.shape, sample, strict=True))
            assert output.dtype == value.dtype


def test_clones_share_or_copy_their_parameters():
    network, (layer, shared, cloned) = cntk_scripts.shared_and_cloned(C, C.sequence.input_variable(7))
    assert [p.shape for p in layer.parameters] == [(5,), (5, 5), (5,), (7, 5)]
    assert shared.parameters == layer.parameters
    assert set(cloned.parameters).isdisjoint(layer.parameters)
    assert network.parameters == layer.parameters + cloned.parameters
    assert network.shape == (5,)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_nested_blocks_ignore_nan_in_the_padding(is_sparse):
    x = C.sequence.input_variable(7, is_sparse=is_sparse)
    network, _ = cntk_scripts.shared_and_cloned(C, x)
    tokens = cntk_scripts.token_sequences()
    padded = np.full((5, 17, 7), np.nan, np.float32)
    for row, ids in zip(padded, tokens, strict=True):
        row[: len(ids)] = np.eye(7)[ids]
    assert_recorded(network.eval({x: C.PackedValue.from_padded(padded, list(map(len, tokens)))}), "shared and cloned")
    assert_recorded(network.eval({x: C.Value.one_hot(tokens, 7)}), "shared and cloned")


def test_shared_parameters_get_the_sum_of_their_gradients():
    network, _ = cntk_scripts.shared_and_cloned(C, C.sequence.input_variable(7, is_sparse=True))
    gradients = network.grad(C.Value.one_hot(cntk_scripts.token_sequences(), 7), network.parameters)
    for i, parameter in enumerate(network.parameters):
        assert_recorded(gradients[parameter], f"shared and cloned gradient {i}")
