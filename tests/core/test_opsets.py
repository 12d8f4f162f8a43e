import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx.reference import ReferenceEvaluator

from cntk2onnx import core
from cntk2onnx.core.primitives.pooling import max_pool, unpool
from cntk2onnx.core.primitives.random import RandomStream, draw
from cntk2onnx.core.primitives.regions import RegionMax
from cntk2onnx.core.primitives.scripts import Script, checked_result
from cntk2onnx.core.primitives.windows import Window
from cntk2onnx.core.target import CUDA, ONNXRUNTIME, PORTABLE
from cntk2onnx.errors import UnsupportedError
from tests.core.expressions import EXPRESSIONS
from tests.core_runs import compile_graph, op_types, runner


def portable(opset):
    return replace(PORTABLE, opset=opset)


def compiled(expression, target):
    leaves = expression.leaves()
    return compile_graph(leaves, [expression.build(*leaves)], target=target)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_every_opset_and_target_computes_what_numpy_does(name):
    expression = EXPRESSIONS[name]
    opsets = [opset for opset in (9, 10, 11, 12, 13, 15, 16, 18, 21) if opset >= expression.since]
    for target in (ONNXRUNTIME, CUDA, *map(portable, opsets)):
        (result,) = runner(compiled(expression, target))(*expression.arrays)
        np.testing.assert_allclose(result, expression.expected(), 1e-5, 1e-6, err_msg=f"{target.name} {target.opset}")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_the_reference_runtime_agrees_at_the_lowest_opset(name):
    expression = EXPRESSIONS[name]
    feed = {f"in{i}": array for i, array in enumerate(expression.arrays)}
    (result,) = ReferenceEvaluator(compiled(expression, portable(expression.since))).run(None, feed)
    np.testing.assert_allclose(result, expression.expected(), 1e-5, 1e-6)


@pytest.mark.parametrize(("opset", "ir_version"), [(9, 4), (10, 5), (11, 6), (12, 7), (15, 8), (19, 9), (21, 10)])
def test_the_ir_version_is_that_of_the_opset(opset, ir_version):
    model = compiled(EXPRESSIONS["hardmax"], portable(opset))
    assert (model.ir_version, [(x.domain, x.version) for x in model.opset_import]) == (ir_version, [("", opset)])
    assert not model.functions


def test_every_float_is_rounded_to_the_float16_that_numpy_gives():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        values = np.concatenate(
            [halves, (halves[1:] + halves[:-1]) / 2, np.nextafter(halves, 0), [65520, -7e4]], dtype="f"
        )
        expected = values.astype(np.float16)
    x = core.leaf("x", np.float32, values.shape)
    model = compile_graph([x], [core.cast(core.cast(x, np.float16), np.float32)], target=portable(9))
    np.testing.assert_array_equal(runner(model)(values)[0], expected)


def test_nan_equals_nothing_at_opset_9():
    a, b = (core.leaf(name, np.float32, [4]) for name in "ab")
    model = compile_graph([a, b], [core.equal(a, b), core.less_equal(a, b)], target=portable(9))
    results = runner(model)(np.float32([np.nan, 1, np.inf, 1]), np.float32([np.nan, np.nan, np.inf, 2]))
    assert [x.tolist() for x in results] == [[False, False, True, False], [False, False, True, True]]


def test_a_refusal_names_the_node_and_the_lowest_opset_for_the_whole_file():
    rows = core.symbol("rows")
    x, places = core.leaf("x", np.float32, [rows]), core.leaf("places", np.int64, [rows])
    with core.originating("block/totals"):
        totals = core.cumulative_sum(x)
    with pytest.raises(UnsupportedError, match=r"'block/totals' needs ONNX's CumSum, which opset 9 lacks.*--opset 11"):
        compile_graph([x], [totals], target=portable(9))
    scattered = core.scatter_add(totals, places, rows)
    with pytest.raises(UnsupportedError, match="--opset 16"):
        compile_graph([x, places], [scattered], target=portable(9))
    compile_graph([x, places], [scattered], target=portable(16))


def test_what_no_opset_can_hold_points_to_the_default_target():
    rng, x = core.leaf("rng", np.int64, [2]), core.leaf("x", np.float64, [2])
    for node in draw(RandomStream(rng, 0), "Normal", (0, 1), [2], core.FLOAT32), core.exp(x):
        with pytest.raises(UnsupportedError, match="convert it for the default target"):
            compile_graph([rng, x], [node], target=PORTABLE)


def test_a_users_function_is_written_out_in_the_opset():
    function = onnx.parser.parse_function("""
        <domain: "user", opset_import: ["": 18]>
        Peak <alpha> (x) => (y) {
            axes = Constant<value_ints = [1]>()
            leaky = LeakyRelu<alpha: float = @alpha>(x)
            y = ReduceMax(leaky, axes)
        }
    """)
    x = core.leaf("x", np.float32, [2, 2])
    y = checked_result(Script(function).call([x], {"alpha": 0.5}, None), 0, core.FLOAT32, [2, 1])
    model = compile_graph([x], [y], target=portable(9))
    assert not model.functions
    assert runner(model)(np.float32([[-4, -2], [1, 3]]))[0].tolist() == [[-1], [3]]


@pytest.mark.parametrize(
    ("name", "avoided"),
    [
        ("wide log softmax", "LogSoftmax"),
        ("wide log sum", "ReduceLogSumExp"),
        ("unpooled", "Scatter"),
        ("hardmax", "Scatter"),
    ],
)
def test_ops_that_other_runtimes_get_wrong_are_avoided(name, avoided):
    assert not any(re.match(avoided, op) for op in op_types(compiled(EXPRESSIONS[name], portable(18))))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(arrays.arrays(np.float32, (2, 7), elements=st.sampled_from([-np.inf, -1, 0, 2, np.inf])), st.integers(1, 7))
def test_tied_winners_keep_their_order(values, count):
    x = core.leaf("x", np.float32, values.shape)
    (found,) = runner(compile_graph([x], [core.top_indices(x, count)], target=PORTABLE))(values)
    assert found.tolist() == np.argsort(-values, kind="stable")[:, :count].tolist()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 3), st.integers(0, 2**16))
def test_unpooling_without_a_scatter_lets_the_last_window_win(size, stride, before, seed):
    windows = (Window(size, stride, before=min(before, size - 1)),)
    image = np.random.default_rng(seed).integers(0, 3, (1, 1, 9)).astype(np.float32)
    x = core.leaf("x", np.float32, image.shape)
    count = max_pool(x, windows).shape[2]
    marks = core.constant(np.arange(1, count + 1).reshape(1, 1, -1), np.float32)
    expected = np.zeros(9)
    for place in range(count):
        start = place * stride - windows[0].before
        expected[max(start, 0) + image[0, 0, max(start, 0) : start + size].argmax()] = place + 1
    (found,) = runner(compile_graph([x], [unpool(marks, x, windows)], target=portable(9)))(image)
    assert found.ravel().tolist() == expected.tolist()


@pytest.mark.parametrize("target", [CUDA, portable(9)], ids=["cuda", "portable"])
def test_regions_are_pooled_without_a_loop(target):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(2, 3, 8, 11)).astype(np.float32)
    (top, bottom), (left, right) = (np.sort(rng.integers(0, n, (2, 2, 9, 2)), 0) for n in (8, 11))
    feed = [images, top, bottom, left, right]
    leaves = [core.leaf("x", a.dtype, a.shape) for a in feed]
    model = compile_graph(leaves, [RegionMax()(*leaves)], target=target)
    assert "Loop" not in op_types(model)
    for (n, r, c, i, j), value in np.ndenumerate(runner(model)(*feed)[0]):
        assert value == images[n, c, top[n, r, i] : bottom[n, r, i] + 1, left[n, r, j] : right[n, r, j] + 1].max()
