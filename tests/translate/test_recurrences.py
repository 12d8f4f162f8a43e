import numpy as np
import onnxruntime
import pytest

import cntk2onnx as C


def close(step, size=2):
    state = C.placeholder(size)
    output = step(C.sequence.past_value(state))
    return output.replace_placeholders({state: output.output})


def test_a_recurrence_reads_two_slices_that_share_an_axis():
    x, y = (C.sequence.input_variable(2, name=name) for name in "xy")
    a, b = (C.sequence.slice(each, 1, 0) for each in (x, y))
    data = [np.arange(2 * n, dtype=np.float32).reshape(n, 2) for n in (4, 2, 3)]
    sums = close(lambda h: b + (h + a)).eval({x: data, y: [10 * each for each in data]})
    for found, each in zip(sums, data, strict=True):
        np.testing.assert_array_equal(found, 11 * each[1:].cumsum(0))


def test_a_recurrence_over_the_whole_batch_is_refused():
    x = C.sequence.input_variable(2)
    with pytest.raises(C.GraphError, match="combines the samples of a batch"):
        C.convert(close(lambda h: x + C.reduce_sum(h, C.Axis.all_axes())))


def test_an_initial_state_that_its_own_recurrence_computes_is_refused():
    x, state = C.sequence.input_variable(2), C.placeholder(2)
    output = C.sequence.past_value(x, state) + x
    with pytest.raises(C.GraphError, match="initial state"):
        C.convert(output.replace_placeholders({state: output.output}))


@pytest.mark.parametrize("lengths", [[3], [5], [2, 1], [2, 3], [5, -1], [3, -1], []])
def test_packed_lengths_that_do_not_add_up_fail_the_run(lengths):
    x = C.sequence.input_variable(2, name="x")
    model = C.convert(C.sequence.last(close(lambda h: h + x)), sequences="packed")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    with pytest.raises(Exception, match="the lengths must add up"):
        session.run(None, {"x": np.ones((4, 2), np.float32), "x_lengths": np.int64(lengths)})
