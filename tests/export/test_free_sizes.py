import numpy as np
import pytest

import cntk2onnx as C


def free_vector(name):
    return C.input_variable(C.FreeDimension, name=name, needs_gradient=True)


@pytest.mark.parametrize(
    ("op", "of_three_cells", "message"),
    [
        (lambda x: C.slice(x, 0, 0, 3), [0, 1, 2], "does not fit"),
        (lambda x: C.slice(x, 0, -3, 0), [0, 1, 2], "does not fit"),
        (lambda x: C.slice(x, 0, -3, -1, -1), [1, 0], "does not fit"),
        (lambda x: C.pad(x, [(0, 2)], mode=1), [0, 1, 2, 1, 0], "cannot mirror"),
        (lambda x: C.pad(x, [(0, 3)], mode=2), [0, 1, 2, 2, 1, 0], "cannot mirror"),
    ],
)
def test_reaching_beyond_a_free_axis_fails_the_run(op, of_three_cells, message):
    session = C.Session(C.convert(C.alias(op(free_vector("x")), name="y")))
    np.testing.assert_array_equal(session.run({"x": np.float32([[0, 1, 2]])})["y"], [of_three_cells])
    with pytest.raises(Exception, match=message):
        session.run({"x": np.float32([[0, 1]])})


@pytest.mark.parametrize("other", [C.FreeDimension, 3])
@pytest.mark.parametrize(("cells", "slopes"), [(1, [321]), (3, [1, 20, 300])])
def test_a_free_size_of_one_broadcasts_in_the_gradient_too(other, cells, slopes):
    product = C.element_times(free_vector("a"), C.input_variable(other, name="b"), name="y")
    data = {
        "a": np.ones((1, cells), np.float32),
        "b": np.float32([[1, 2, 3]]),
        "y_gradient": np.float32([[1, 10, 100]]),
    }
    found = C.Session(C.convert(product, gradients=["a"])).run(data)
    np.testing.assert_array_equal(found["a_gradient"], [slopes])


@pytest.mark.parametrize("shape", [(2, 6, 5), (2, 2, 3)])
@pytest.mark.parametrize(("kind", "reduce"), [("Average", np.mean), ("Max", np.max)])
def test_global_pooling_covers_another_size_than_was_saved(kind, reduce, shape):
    inner, x = C.placeholder(), C.input_variable((2, 4, 4), name="x")
    saved = C.pooling(inner, C.MAX_POOLING if kind == "Max" else C.AVG_POOLING, (4, 4))  # As CNTK's files have it.
    y = C.as_block(saved, [(inner, x)], f"Global{kind}Pooling", "y")
    images = np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32)
    found = C.Session(C.convert(y, shapes={"x": shape})).run({"x": images})["y"]
    np.testing.assert_allclose(found, reduce(images, (2, 3), keepdims=True), atol=1e-6)
