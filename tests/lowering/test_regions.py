import numpy as np
import pytest

from cntk2onnx import GraphError, Session, convert
from cntk2onnx.graph.model import FREE
from tests.plain_graphs import fed, node, stored
from tests.window_graphs import MAX, convolution, counting, evaluate


def test_a_manual_crop_takes_x_before_y():
    x, y = counting(1, 2, 5, 6), node("Crop", fed("x", (2, 5, 6)), fed("like", (1, 2, 3)), offset=[2, 1])
    np.testing.assert_array_equal(evaluate(y, x=x, like=counting(1, 1, 2, 3)), x[..., 1:3, 2:5])


def down_and_up(x):
    small = node("ReLU", convolution(np.ones((1, 1, 3, 3)), x, (1, 2, 2), (False, True, True)))
    return convolution(np.ones((1, 1, 6, 8)), small, (1, 2, 2), transpose=True)


@pytest.mark.parametrize("shape", [(1, 10, 12), (1, FREE, FREE)])
def test_an_automatic_crop_lines_its_operands_up(shape):
    x, image = fed("x", shape), counting(1, 1, 10, 12)
    large = down_and_up(x)
    expected = evaluate(large, x=image)[..., 2:12, 3:15]  # CNTK 2.7's offsets.
    np.testing.assert_array_equal(evaluate(node("Crop", large, x), x=image), expected)
    other = fed("other", shape)
    np.testing.assert_array_equal(evaluate(node("Crop", large, other, x, other), x=image, other=image), expected)


def test_impossible_crops_are_refused():
    x = fed("x", (1, 10, 12))
    small = convolution(np.ones((1, 1, 2, 2)), x, (1, 2, 2))
    for crop, message in [
        (node("Crop", x, small, offset=[7, 0]), "reaches outside"),
        (node("Crop", x, small), "different scales"),
        (node("Crop", x, fed("other", (1, 2, 2))), "no path"),
    ]:
        with pytest.raises(GraphError, match=message):
            convert(crop.owner)


def roi_pooling(x, regions, scale=1.0):
    return node("ROIPooling", x, regions, name="y", poolingType=MAX, roiOutputShape=(2, 2), spatialScale=scale)


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([0, 0, 6, 10], [[10, 12], [22, 24]]),
        ([1, 1, 5, 5], [[11, 12], [15, 16]]),  # Halves round up, and bins overlap.
        ([4, 8, 11, 11], [[24, 0], [24, 0]]),
        ([-4, -4, 2, 2], [[0, 0], [0, 6]]),
        ([4, 4, 0, 0], [[11, 11], [11, 11]]),
    ],
)
def test_roi_pooling(box, expected):
    y = roi_pooling(fed("x", (2, FREE, FREE)), fed("boxes", (1, 4)), 0.5)
    result = evaluate(y, x=counting(2, 2, 6, 4), boxes=np.float32([[box], [[0, 0, 6, 10]]]))
    assert result[0, 0, 0].tolist() == expected
    assert result[1, 0, 1].tolist() == [[82, 84], [94, 96]]


def test_the_gradient_of_roi_pooling_reaches_the_bottom_of_a_tall_image():
    y = roi_pooling(fed("x", (1, 6, 2)), stored([[0, 0, 1, 5], [0, 4, 1, 5]]))
    results = Session(convert(y.owner, gradients=["x"])).run(
        {"x": counting(1, 1, 6, 2), "y_gradient": np.ones((1, 2, 1, 2, 2), np.float32)}
    )
    assert results["x_gradient"][0, 0].T.tolist() == [[0, 0, 1, 0, 1, 2]] * 2


def test_the_native_proposal_layer_gives_cntks_boxes_for_each_image():
    state = {"feat_stride": 16, "scales": [2], "test_pre_nms_topN": 10, "test_post_nms_topN": 5}
    state |= {"test_nms_thresh": 0.4, "test_min_size": 24.0}
    inputs = fed("scores", (6, 2, 3)), fed("deltas", (12, 2, 3)), fed("image", (6,))
    y = node("UserFunction", *inputs, native=True, op_name="ProposalLayerOp", state=state)
    scores, deltas = np.sin(counting(6, 2, 3) - 1), np.cos(counting(12, 2, 3) - 1) / 4
    sizes = np.float32([[60, 40, 56, 40, 70, 50]] * 2)
    boxes = evaluate(y, scores=np.stack([scores, -scores]), deltas=np.stack([deltas] * 2), image=sizes)
    recorded = [
        [[2, 5.697, 26.156, 39], [11.414, 0, 57, 20.416], [32.29, 0, 57, 39], [0, 0, 0, 0]],
        [[2, 0, 26.89, 23.711], [21.791, 13.523, 57, 34.53], [15.341, 0, 35.966, 27.572], [2, 0, 57, 27.888]],
    ]
    np.testing.assert_allclose(boxes, recorded, atol=1e-3)
