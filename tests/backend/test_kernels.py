import numpy as np
import pytest

import cntk2onnx as C
from tests.quantize.models import frames, noise, op_types, weight_bytes


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"target": "cuda"}, {"target": "portable"}], ids=str)
def test_an_infinity_that_is_added_to_a_gate_saturates_it(options):
    weight, data = noise(6, 6) / 3, noise(5, 6)
    data[1, 2], data[1, 4], data[2, 0], data[4, 1] = np.inf, -np.inf, -np.inf, np.nan
    matrix, x = C.constant(weight), C.sequence.input_variable(6, name="x")
    y = C.layers.Recurrence(lambda h, x: C.tanh(C.times(h, matrix) + x))(x)
    states = [np.zeros(6)]
    for frame in data:
        states.append(np.tanh(states[-1] @ weight + frame))
    found = frames(C.convert(y, **options), [data])
    np.testing.assert_allclose(found[:4], states[1:5], atol=1e-5)
    assert np.isnan(found[4, 1])


@pytest.mark.parametrize("target", ["cuda", "portable"])
def test_a_cell_that_runs_in_both_directions_is_stored_once(target):
    cell, x, data = C.layers.LSTM(64), C.sequence.input_variable(64, name="x"), noise(4, 64)
    y = C.splice(C.layers.Recurrence(cell)(x), C.layers.Recurrence(cell, go_backwards=True)(x))
    model = C.convert(y, target=target)
    assert "LSTM" in op_types(model)
    assert weight_bytes(model) < 1.1 * sum(each.value.nbytes for each in y.parameters)
    np.testing.assert_allclose(frames(model, [data[::-1]])[::-1, :64], frames(model, [data])[:, 64:], atol=1e-5)


def test_no_two_cells_of_a_portable_file_read_the_same_tensor():
    x, data = C.sequence.input_variable(6, name="x"), list(noise(3, 5, 6))
    y = C.splice(*(C.layers.Recurrence(cell)(x) for cell in (C.layers.LSTM(4), C.layers.GRU(5), C.layers.LSTM(3))))
    model = C.convert(y, target="portable")
    assert len({node.input[0] for node in model.graph.node if node.op_type in ("LSTM", "GRU")}) == 3
    np.testing.assert_allclose(frames(model, data), frames(C.convert(y, optimize=False), data), atol=1e-5)
