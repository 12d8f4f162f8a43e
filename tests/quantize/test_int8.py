from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cntk2onnx as C
from cntk2onnx.core.costs import Costs
from cntk2onnx.core.subgraphs import graphs_in
from cntk2onnx.core.target import ONNXRUNTIME, TARGETS
from cntk2onnx.quantize import Drift, quantize_int8, storage
from cntk2onnx_conformance.selfcheck import check
from cntk2onnx_runtime import PackedValue
from tests.plain_graphs import fed, node
from tests.quantize.models import (
    WIDTH,
    error,
    frames,
    layer,
    noise,
    op_types,
    recurrence,
    residual_network,
    weight_bytes,
)

KERNEL = "MatMulIntegerToFloat"


@pytest.fixture(autouse=True, scope="module")
def small_layers_count_as_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TARGETS, ONNXRUNTIME.name, replace(ONNXRUNTIME, costs=Costs(int8_product=WIDTH * WIDTH)))
        yield


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(64, 100), st.integers(-6, 6))
def test_each_column_of_a_product_is_near_the_true_one_at_any_magnitude(rows, columns, exponent):
    weights = noise(WIDTH, columns) * np.logspace(-3, 3, columns, dtype=np.float32)
    weights[:, 5] = 0
    x = noise(rows, WIDTH, seed=1) * np.float32(10.0**exponent)
    model = C.convert(C.times(C.input_variable(WIDTH, name="x"), C.parameter(init=weights)), quantize="int8")
    assert KERNEL in op_types(model)
    bound = np.abs(x).max() * np.abs(weights).max(0) * WIDTH * (1 / 127 + 1 / 255)  # Half a step of each.
    assert (np.abs(frames(model, x) - x @ weights) <= bound).all()


def test_the_largest_products_do_not_saturate():
    y = C.times(C.input_variable(WIDTH, name="x"), C.parameter((WIDTH, WIDTH), init=1))
    found = frames(C.convert(y, quantize="int8"), np.ones((9, WIDTH), np.float32))
    np.testing.assert_allclose(found, WIDTH, rtol=1e-5)


@pytest.mark.parametrize("kind", ["plain", "projected"])
def test_recurrences_ignore_padding_in_each_way_of_batching(kind):
    y = recurrence(kind)
    exact, model = C.convert(y), C.convert(y, quantize="int8")
    onnx.checker.check_model(model, full_check=True)
    assert {KERNEL, "MatMulNBits"} <= op_types(model)
    assert (model.graph.input, model.graph.output) == (exact.graph.input, exact.graph.output)
    assert "made-up data" in model.doc_string and "agrees with its samples run alone" in check(model)
    read = {name for graph in graphs_in(model.graph) for each in graph.node for name in each.input}
    assert read >= {tensor.name for tensor in model.graph.initializer}
    for graph in list(graphs_in(model.graph))[1:]:  # Or else ONNX Runtime packs the weights anew at each step.
        made_here = {each.output[0] for each in graph.node}
        assert all(each.input[1] in made_here for each in graph.node if each.op_type == "MatMulNBits")
    x = noise(5, WIDTH)
    x[2, 7] = np.nan
    assert np.isnan(frames(model, [x, x[:2]])).all(1).tolist() == [False, False, True, True, True, False, False]
    for lengths in map(np.array, ([7], [5, 4, 5], [200, 2, 3, 1])):
        x, results = noise(len(lengths), max(lengths), WIDTH), []
        for padding in (0, 1e9, np.nan):
            x[np.arange(max(lengths)) >= lengths[:, None]] = padding
            results.append(frames(model, PackedValue.from_padded(x, lengths)))
            np.testing.assert_array_equal(results[-1], results[0])
        assert error(results[0], frames(exact, PackedValue.from_padded(x, lengths))) < 0.05


@pytest.mark.parametrize(
    ("cell", "size"), [("LSTM", 24), ("LSTM", 96), ("LSTM", 400), ("GRU", 128), ("GRU", 512), ("RNNStep", 128)]
)
def test_a_sequence_gives_the_same_alone_and_in_any_batch(monkeypatch, cell, size):
    monkeypatch.setitem(TARGETS, ONNXRUNTIME.name, ONNXRUNTIME)
    x = C.sequence.input_variable(50, is_sparse=True, name="x")
    y = C.layers.Recurrence(getattr(C.layers, cell)(size))(C.layers.Embedding(400)(x))
    model, words = C.convert(y, quantize="int8"), np.eye(50, dtype=np.float32)
    assert weight_bytes(model) < 0.45 * weight_bytes(C.convert(y))
    alone = frames(model, [words[3:12]])
    assert 0 < error(alone, y.eval([words[3:12]])[0]) < 0.03
    for others in ([words[:8]], [words[: 1 + n % 40] for n in range(80)]):
        np.testing.assert_allclose(frames(model, [words[3:12], *others])[:9], alone, atol=1e-6)


@settings(max_examples=10)
@given(st.sampled_from([C.tanh, C.relu, C.sigmoid]), st.sampled_from([0, 1e-9, 1e9, np.nan]), st.integers(0, WIDTH - 1))
def test_a_sample_is_scaled_by_itself_and_a_nan_stays_in_its_row(activation, other, place):
    model = C.convert(layer(activation(layer(C.input_variable(WIDTH, name="x"))), seed=1), quantize="int8")
    x = noise(3, WIDTH)
    x[1] *= np.nan_to_num(other, nan=1)
    x[1, place] = other
    together = frames(model, x)
    np.testing.assert_allclose(together[:1], frames(model, x[:1]), atol=1e-6)
    assert np.isfinite(together[[0, 2]]).all()
    if activation is not C.relu:  # Runtimes differ in what the rectifier makes of NaN.
        assert (np.isnan(together[1]) == np.isnan(other)).all()


@pytest.mark.parametrize("options", [{"target": "cuda"}, {"opset": 9}])
def test_other_targets_get_int8_weights_in_standard_ops(options):
    image, x = C.input_variable((32, 2, 2), name="x"), noise(3, 32, 2, 2)
    y = layer(C.reshape(residual_network(image), 64))
    exact, model = C.convert(y), C.convert(y, quantize="int8", **options)
    onnx.checker.check_model(model, full_check=True)
    assert [opset.domain for opset in model.opset_import] == [""]
    assert sum(tensor.data_type == tensor.INT8 for tensor in model.graph.initializer) == 2
    assert 0 < error(frames(model, x), frames(exact, x)) < 0.02


def test_a_table_too_large_to_restore_gives_the_same_rows(monkeypatch):
    y = C.times(C.input_variable(100, is_sparse=True, name="x"), C.parameter(init=noise(100, WIDTH)))
    restored, x = C.convert(y, quantize="int8"), np.eye(100, dtype=np.float32)
    monkeypatch.setattr(storage, "_MAX_RESTORED_CELLS", 0)
    model = C.convert(y, quantize="int8")
    assert model != restored
    np.testing.assert_array_equal(frames(model, x), frames(restored, x))


def test_an_embedding_table_shrinks_and_keeps_samples_apart():
    table = noise(100, WIDTH) * np.logspace(-3, 3, 100, dtype=np.float32)[:, None]
    y = C.times(C.input_variable(100, is_sparse=True, name="x"), C.parameter(init=table))
    model = C.convert(y, quantize="int8")
    assert weight_bytes(model) < table.nbytes / 3
    assert "agrees with its samples run alone" in check(model)
    found = frames(model, np.eye(100, dtype=np.float32))
    assert (np.abs(found - table) <= np.abs(table).max(1, keepdims=True) / 253).all()


def test_convolutions_are_calibrated_and_the_report_is_true(tmp_path):
    x = noise(20, 3, 8, 8)
    np.save(tmp_path / "x.npy", x)
    exact = C.convert(residual_network(C.input_variable((3, 8, 8), name="x")))
    model, report = quantize_int8(exact, tmp_path / "x.npy")
    onnx.checker.check_model(model, full_check=True)
    assert "BatchNormalization" not in op_types(model) and model.metadata_props == exact.metadata_props
    assert (report.layers, report.samples, report.warnings) == ({"Conv": 3}, 20, [])
    (drift,) = report.drifts.values()
    assert 0 < drift.relative == pytest.approx(error(frames(model, x), frames(exact, x)), rel=1e-3)
    assert drift.relative < 0.05
    assert model == quantize_int8(exact, tmp_path / "x.npy")[0]


def test_convolutions_may_feed_a_recurrence(tmp_path):
    x, state = noise(12, 3, 4, 4), C.placeholder(WIDTH)
    np.savez(tmp_path / "x.npz", **{"x": x, "x.lengths": [7, 1, 4]})
    features = C.reshape(residual_network(C.sequence.input_variable((3, 4, 4), name="x")), (256,))
    y = C.sin(layer(features) / 8 + layer(C.sequence.past_value(state)) / 2)
    exact = C.convert(y.replace_placeholders({state: y.output}))
    model, report = quantize_int8(exact, tmp_path / "x.npz")
    onnx.checker.check_model(model, full_check=True)
    assert report.layers == {"Conv": 3, "MatMul": 2}
    assert error(*(frames(each, [x[:5], x[5:]]) for each in (model, exact))) < 0.05


def test_convolutions_stay_in_float_without_data():
    y = residual_network(C.input_variable((3, 8, 8), name="x"))
    with pytest.warns(UserWarning, match="stay in float.*--calibrate|Nothing was quantized"):
        model = C.convert(y, quantize="int8")
    assert model.graph == C.convert(y).graph and "--calibrate" in model.doc_string


def test_a_fixed_batch_size_leaves_out_the_last_short_batch(tmp_path):
    np.save(tmp_path / "x.npy", noise(7, WIDTH))
    y = layer(C.input_variable(WIDTH))
    assert quantize_int8(C.convert(y, batch_size=3), tmp_path / "x.npy")[1].samples == 6
    with pytest.raises(C.Error, match="at least 8"):
        C.convert(y, batch_size=8, quantize="int8", calibrate=tmp_path / "x.npy")


def test_refusals(tmp_path):
    y, data = layer(C.input_variable(WIDTH)), tmp_path / "x.npy"
    np.save(data, np.full((2, WIDTH), np.inf, np.float32))
    for options, message in [
        ({"quantize": "int4"}, "must be 'int8'"),
        ({"calibrate": data}, "add --quantize"),
        ({"quantize": "int8", "streams": {"x": "S0"}}, "add --calibrate"),
        ({"quantize": "int8", "gradients": "all"}, "gradients cannot be quantized"),
        ({"quantize": "int8", "calibrate": data}, r"x\.npy.*NaN or infinity"),
        ({"quantize": "int8", "calibrate": tmp_path}, "not a regular file"),
        ({"quantize": "int8", "calibrate": data, "path": data}, "is the calibration data"),
    ]:
        with pytest.raises(C.Error, match=message):
            C.convert(y, **options)
    with pytest.raises(C.UnsupportedError, match="float64"):
        C.convert(node("Tanh", fed("x", (2,), dtype=np.float64)).owner, quantize="int8")


def test_drift_adds_up_batches_and_hides_nothing():
    drift = Drift()
    drift.add(np.array([[3.0, 0]]), np.array([[3.0, 0]]))
    drift.add(np.array([[0, 4.0]]), np.array([[3.0, 0]]))
    drift.add(np.zeros((1, 2)), np.zeros((2, 2)))
    assert (drift.relative, drift.largest, drift.other_winner, drift.vectors, drift.other_sizes) == (1, 4, 1, 2, 1)
    drift.add(np.ones(1), np.array([np.nan]))
    assert drift.relative == drift.largest == np.inf


def test_a_portable_scan_reads_only_initializers_from_outside():
    y, x = recurrence("projected"), [noise(5, WIDTH)]
    model = C.convert(y, target="portable", quantize="int8")
    (body,) = (each.g for node in model.graph.node for each in node.attribute if each.HasField("g"))
    read = {name for node in body.node for name in node.input}
    assert read.isdisjoint(name for node in model.graph.node for name in node.output)
    exact = C.convert(y, target="portable")
    assert weight_bytes(model) < 0.3 * weight_bytes(exact)
    assert 0 < error(frames(model, x), frames(exact, x)) < 0.03
