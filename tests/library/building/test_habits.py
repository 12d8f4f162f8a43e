"""Small things that scripts rely on. The expected shapes and settings are those that CNTK 2.7 reports."""

import numpy as np
import pytest

import cntk as C
from cntk import cntk_py
from cntk.io import CTFDeserializer, ImageDeserializer, StreamDef, StreamDefs, transforms
from tests.user_functions import square

INFERRED, FREE = C.InferredDimension, C.FreeDimension


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda x: C.relu(x * 2), (INFERRED, 3)),
        (lambda x: C.reduce_sum(x, 0), (1, 3)),
        (lambda x: C.reshape(x, -1), (INFERRED,)),
        (lambda x: C.unpack_batch(x), (FREE, INFERRED, 3)),
        (lambda x: C.layers.Activation(C.tanh)(x) + 1, (INFERRED, 3)),
    ],
)
def test_a_size_that_follows_from_an_inferred_one_is_shown_as_inferred(build, shape):
    assert build(C.input_variable((INFERRED, 3))).shape == shape


def test_a_user_function_can_declare_such_a_size():
    y = square(C.input_variable((INFERRED, 3)) * 2)
    np.testing.assert_array_equal(y.eval(np.ones((1, 2, 3), np.float32)), np.full((1, 2, 3), 4))


def test_a_parameter_may_be_empty_but_not_an_input():
    assert C.layers.Embedding(0)(C.input_variable(3)).parameters[0].value.shape == (3, 0)
    with pytest.raises(ValueError, match="a size is positive"):
        C.input_variable((0, 3))


def test_sampling_weights_with_a_batch_axis_are_refused_once_they_run():
    sample = C.random_sample(C.input_variable(3), 2, True)
    with pytest.raises(ValueError, match="same for all samples"):
        sample.eval(np.ones((1, 3), np.float32))


def test_numpy_makes_an_array_of_objects_from_sequences_of_unequal_lengths():
    doubled = C.sequence.input_variable(2) * 2
    result = doubled.eval([np.ones((n, 2), np.float32) for n in (3, 1)])
    assert isinstance(result, list)
    assert [x.tolist() for x in np.asarray(result)] == [[[2, 2]] * 3, [[2, 2]]]
    assert [x.tolist() for x in doubled.eval(result)] == [[[4, 4]] * 3, [[4, 4]]]
    assert np.asarray(doubled.eval(np.ones((2, 3, 2), np.float32))).dtype == np.float32


def test_a_configuration_makes_a_source(tmp_path):
    (tmp_path / "data.ctf").write_text("|x 1\n|x 2\n|x 3\n")
    config = cntk_py.MinibatchSourceConfig([CTFDeserializer(tmp_path / "data.ctf", {"x": StreamDef("x", 1)})], False)
    config.max_sweeps = 1
    (data,) = cntk_py.create_composite_minibatch_source(config).next_minibatch(10).values()
    assert data.asarray().ravel().tolist() == [1, 2, 3]
    config.max_samples = 2
    with pytest.raises(ValueError, match="not both"):
        cntk_py.to_dictionary(config)


def test_a_configuration_shows_its_settings():
    steps = [transforms.crop("randomside", side_ratio=(0.2, 0.5)), transforms.scale(4, 5, 3), transforms.color(0.5)]
    streams = StreamDefs(x=StreamDef("image", transforms=steps), y=StreamDef("label", 7))
    shown = cntk_py.to_dictionary(cntk_py.MinibatchSourceConfig([ImageDeserializer("map.txt", streams)]))
    (images,) = shown.pop("deserializers")
    assert shown == {
        "frameMode": False, "multiThreadedDeserialization": True, "randomize": True, "traceLevel": 1,
        "randomizationSeed": 0, "randomizationWindow": 128, "sampleBasedRandomizationWindow": False,
    }  # fmt: skip
    crop, scale, color, last = images["input"]["x"]["transforms"]
    assert (crop["sideRatio"], scale["interpolations"], color["brightnessRadius"]) == ("0.2:0.5", "linear", 0.5)
    assert (last, images["input"]["y"]) == ({"type": "Transpose"}, {"labelDim": 7})


def test_the_device_of_a_value_can_also_be_called():
    assert C.Value(np.ones((1, 1), np.float32)).deep_clone().device() == C.cpu()
