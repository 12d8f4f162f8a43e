import itertools

import numpy as np
import onnx
import pytest
from scipy import stats

from cntk2onnx import GraphError, Session, UnsupportedError, convert
from cntk2onnx.graph.axis import BATCH_AXIS, DEFAULT_SEQUENCE_AXIS
from cntk2onnx.graph.model import FREE, GraphFunction, GraphVariable, Kind

FLOAT = np.dtype(np.float32)
SEQUENCE = (BATCH_AXIS, DEFAULT_SEQUENCE_AXIS)
WEIGHTS = np.float32([1, 0, 3, 4, 2, 10])
SIGNIFICANCE = 1e-3
SAMPLERS = ["RandomSample", "RandomSampleInclusionFrequency"]
ids = itertools.count()


def node(op, *inputs, name="", **attributes):
    function = GraphFunction(op, f"{op}{next(ids)}", name, list(inputs), attributes)
    function.outputs.append(GraphVariable(Kind.OUTPUT, f"{function.uid}_Output_0", name, owner=function))
    return function.outputs[0]


def fed(name, shape, axes=(BATCH_AXIS,), dtype=FLOAT):
    return GraphVariable(Kind.INPUT, name, name, shape, np.dtype(dtype), axes, needs_gradient=True)


def stored(value):
    value = np.asarray(value, FLOAT)
    return GraphVariable(Kind.CONSTANT, f"Constant{next(ids)}", "", value.shape, FLOAT, (), value=value)


def distribution(kind, parameters, like=None, shape=(20_000,), dtype=FLOAT, seed=1, offset=0, name="y"):
    attributes = {"randomDistributionType": kind, "randomDistributionArgs": parameters}
    attributes |= {"rngSeed": seed, "rngOffset": offset}
    if like is None:
        return node("RandomDistribution", name=name, newShape=shape, newDataType=np.dtype(dtype), **attributes)
    return node("RandomDistribution", like, name=name, **attributes)


def dropout(x, rate, name="y"):
    return node("Dropout", x, name=name, dropoutRate=rate, rngSeed=1, rngOffset=0)


def sampler(op, weights, count, duplicates, name="y"):
    return node(op, weights, name=name, numSamples=count, allowDuplicates=duplicates, rngSeed=1, rngOffset=0)


def export(*outputs, **options):
    root = GraphFunction("Combine", "root", inputs=list(outputs), outputs=list(outputs))
    model = convert(root, outputs=outputs, **options)
    onnx.checker.check_model(model, full_check=True)
    return model


def session(*outputs, **options):
    return Session(export(*outputs, **options))


def has_rng(runner):
    return any(entry.role == "rng" for entry in runner.signature.inputs)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("like", [False, True])
@pytest.mark.parametrize(
    ("kind", "parameters", "law"),
    [
        ("uniform", [-1, 3], stats.uniform(-1, 4)),
        ("normal", [2, 3], stats.norm(2, 3)),
        ("gumbel", [1, 2], stats.gumbel_r(1, 2)),
        ("bernoulli", [0.3], None),
    ],
)
def test_distributions(kind, parameters, law, like, dtype):
    y = distribution(kind, parameters, fed("x", (FREE, 10), dtype=dtype) if like else None, (200, 10, 10), dtype)
    draws = session(y).run({"x": np.full((200, 10, 10), np.nan, dtype)} if like else {})["y"]
    assert (draws.shape, draws.dtype) == ((200, 10, 10), dtype)
    if law is None:
        assert set(draws.flat) == {0, 1}
        assert stats.binomtest(int(draws.sum()), draws.size, *parameters).pvalue > SIGNIFICANCE
    else:
        assert stats.kstest(draws.ravel(), law.cdf).pvalue > SIGNIFICANCE


def test_the_state_starts_as_saved_advances_and_resumes():
    model = export(distribution("normal", [0, 1], shape=(50,), seed=2**64 - 2, offset=10_000))
    runner, resumed = Session(model), Session(model)
    assert runner.save_state()["rng"].tolist() == [-2, 10_000]
    first = runner.run({})["y"]
    np.testing.assert_array_equal(Session(model).run({})["y"], first)
    assert runner.save_state()["rng"].tolist() == [-2, 10_001]
    resumed.restore_state(runner.save_state())
    second = runner.run({})["y"]
    assert not set(first) & set(second)
    np.testing.assert_array_equal(resumed.run({})["y"], second)


def test_nodes_are_independent_even_with_one_seed():
    nodes = [distribution("uniform", [0, 1], seed=seed, name=f"y{i}") for i, seed in enumerate([1, 1, 2, 1, 0])]
    runner = session(*nodes)
    draws = [*runner.run({}).values(), *runner.run({}).values()]
    assert np.abs(np.triu(np.corrcoef(draws), 1)).max() < 4 / np.sqrt(20_000)


def test_a_graph_built_again_resumes_the_same_draws():
    def draws(*seeds):
        runner = session(*(distribution("uniform", [0, 1], shape=(9,), seed=s, name=f"y{s}") for s in seeds))
        runner.restore_state({"rng": np.array([5, 8])})
        return np.array(list(runner.run({}).values()))

    np.testing.assert_array_equal(draws(1, 2), draws(3, 4))
    assert not set(draws(1, 2)[1]) & set(draws(1, 7)[1])


@pytest.mark.parametrize(
    ("kind", "parameters", "error", "message"),
    [
        ("uniform", [1, 1], GraphError, "low end below"),
        ("normal", [0, -1], GraphError, "not negative"),
        ("gumbel", [0, np.nan], GraphError, "not negative"),
        ("bernoulli", [1.5], GraphError, "between 0 and 1"),
        ("normal", [0], GraphError, "its parameters are"),
        ("poisson", [1], UnsupportedError, "poisson"),
    ],
)
def test_impossible_distributions_are_refused(kind, parameters, error, message):
    with pytest.raises(error, match=message):
        export(distribution(kind, parameters))


def test_draws_pass_no_gradient():
    x = fed("x", (6,), ())
    noise = node("Plus", distribution("normal", [0, 1], x, name=""), sampler(SAMPLERS[1], x, 3, True, ""))
    noise = node("Plus", noise, sampler(SAMPLERS[1], x, 3, False, ""))
    noise = node("Plus", noise, sampler(SAMPLERS[0], x, 1, False, ""))
    runner = session(node("Plus", x, noise, name="y"), gradients=["x"])
    results = runner.run({"x": WEIGHTS, "y_gradient": np.ones((1, 6), FLOAT)})
    np.testing.assert_array_equal(results["x_gradient"], np.ones(6))


@pytest.mark.parametrize(("rate", "training"), [(0.25, False), (0.0, True)])
def test_idle_dropout_is_the_identity_and_has_no_state(rate, training):
    runner = session(dropout(fed("x", (6,)), rate), training=training)
    assert not has_rng(runner)
    np.testing.assert_array_equal(runner.run({"x": WEIGHTS[None]})["y"], WEIGHTS[None])


def test_dropout_uses_one_mask_forward_and_backward_and_a_new_one_on_each_run():
    runner = session(dropout(fed("x", (1000,)), 0.25), gradients=["x"])
    feed = {"x": np.full((20, 1000), 3, FLOAT), "y_gradient": np.full((20, 1000), 6, FLOAT)}
    first, second = runner.run(feed), runner.run(feed)
    np.testing.assert_allclose(np.unique(first["y"]), [0, 4])
    np.testing.assert_array_equal(first["x_gradient"], 2 * first["y"])
    dropped = [(run["y"] == 0).astype(int) for run in (first, second)]
    counts = np.bincount((2 * dropped[0] + dropped[1]).ravel())
    assert stats.chisquare(counts, np.array([9, 3, 3, 1]) / 16 * 20_000).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("rate", [-0.1, 1.0, np.nan])
def test_impossible_dropout_rates_are_refused(rate):
    with pytest.raises(GraphError, match="dropout rate"):
        export(dropout(fed("x", (3,)), rate))


def test_a_value_broadcast_along_sequences_is_dropped_anew_in_each_frame():
    spread = node("ReconcileDynamicAxis", stored(np.ones(100)), fed("x", (), SEQUENCE))
    runner = session(dropout(spread, 0.5), training=True, keep_sequence_axis=True)
    frames = np.concatenate(list(runner.run({"x": [np.zeros(3, FLOAT), np.zeros(1, FLOAT)]})["y"]))
    assert len(np.unique(frames, axis=0)) == 4


def recurrence(step):
    """y[t] = x[t] + step(y[t - 1]), from a state of ones."""
    past = node("PastValue", offset=1)
    y = node("Plus", fed("x", (100,), SEQUENCE), step(past), name="y")
    past.owner.inputs += [y, stored(1)]
    return y


def test_draws_in_a_recurrence_differ_in_each_frame():
    y = recurrence(lambda past: node("Plus", past, distribution("normal", [0, 1], past, name="")))
    walks = session(y).run({"x": [np.zeros((n, 100), FLOAT) for n in (30, 1, 12)]})["y"]
    steps = np.concatenate([np.diff(walk, axis=0, prepend=1) for walk in walks])
    assert stats.kstest(steps.ravel(), stats.norm.cdf).pvalue > SIGNIFICANCE
    assert np.abs(np.triu(np.corrcoef(steps), 1)).max() < 0.5


@pytest.mark.parametrize("sequences", ["padded", "packed"])
def test_dropout_in_a_recurrence_is_differentiated_with_each_frames_mask(sequences):
    runner = session(recurrence(lambda past: dropout(past, 0.5, "")), gradients=["x"], sequences=sequences)
    ones = [np.ones((n, 100), FLOAT) for n in (4, 1, 3)]
    results = runner.run({"x": ones, "y_gradient": ones})
    masks = [2.0 * (y != 1) for y in results["y"]]
    assert len(np.unique(np.concatenate(masks), axis=0)) == 8
    for mask, gradient in zip(masks, results["x_gradient"], strict=True):
        expected = np.ones_like(mask)
        for t in reversed(range(len(mask) - 1)):
            expected[t] += mask[t + 1] * expected[t + 1]
        np.testing.assert_array_equal(gradient, expected)


@pytest.mark.parametrize("shape", [(6,), (1, 6)])
def test_samples_with_duplicates_are_one_hot_rows_by_weight(shape):
    rows = session(sampler("RandomSample", stored(WEIGHTS.reshape(shape)), 4000, True)).run({})["y"]
    np.testing.assert_array_equal(rows, np.eye(6, dtype=FLOAT)[rows.argmax(1)], strict=True)
    assert not rows[:, 1].any()
    assert stats.chisquare(rows.sum(0)[WEIGHTS > 0], 200 * WEIGHTS[WEIGHTS > 0]).pvalue > SIGNIFICANCE


def test_samples_without_duplicates_include_each_class_as_often_as_rejection_would():
    runner, runs, p = session(sampler("RandomSample", stored(WEIGHTS), 3, False)), 2000, WEIGHTS / 20
    included = np.array([runner.run({})["y"].sum(0) for _ in range(runs)])
    assert set(included.flat) == {0, 1}
    chances = np.zeros(6)
    for a, b, c in itertools.permutations(range(6), 3):
        chances[[a, b, c]] += p[a] * p[b] / (1 - p[a]) * p[c] / (1 - p[a] - p[b])
    for count, chance in zip(included.sum(0), chances, strict=True):
        assert stats.binomtest(int(count), runs, chance).pvalue > SIGNIFICANCE


def test_a_product_with_a_sample_gathers_its_rows():
    table = np.arange(12).reshape(6, 2)
    sample = sampler("RandomSample", stored(WEIGHTS), 3, False, "sample")
    y = node("Times", stored(table), sample, name="y", outputRank=1)
    results = session(y, sample).run({})
    np.testing.assert_array_equal(results["y"], results["sample"] @ table)
    assert not {"MatMul", "ScatterElements"} & {x.op_type for x in export(y).graph.node}


def test_inclusion_frequency_with_duplicates_draws_nothing():
    runner = session(sampler(SAMPLERS[1], stored(WEIGHTS[None]), 40, True))
    assert not has_rng(runner)
    np.testing.assert_allclose(runner.run({})["y"], 2 * WEIGHTS[None], strict=True)


def test_inclusion_frequency_of_constant_weights_is_estimated_once():
    runner = session(sampler(SAMPLERS[1], stored(WEIGHTS), 3, False))
    np.testing.assert_array_equal(runner.run({})["y"], runner.run({})["y"])


def test_inclusion_frequency_uses_the_mean_number_of_tries():
    runner = session(sampler(SAMPLERS[1], fed("weights", (4,), ()), 3, False))
    frequencies = np.array([runner.run({"weights": np.ones(4, FLOAT)})["y"] for _ in range(400)])
    tries = np.log1p(-frequencies[:, 0]) / np.log(3 / 4)
    assert stats.ttest_1samp(tries, 4 / 4 + 4 / 3 + 4 / 2).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("op", SAMPLERS)
@pytest.mark.parametrize(
    ("weights", "count", "duplicates", "message"),
    [
        ([1, 2], 0, True, "at least 1"),
        ([1, -2, 3], 1, True, "not negative, but one is -2"),
        ([1, np.nan, 3], 1, True, "must be finite"),
        ([0, 0], 1, True, "not enough classes"),
        ([1, 2, 3], 3, False, "less than the number of classes"),
        ([1, 0, 0, 0, 2], 3, False, "not enough classes: 2 have"),
        ([[1, 2], [3, 4]], 1, True, "one row"),
    ],
)
def test_impossible_samples_are_refused(op, weights, count, duplicates, message):
    with pytest.raises(GraphError, match=message):
        export(sampler(op, stored(weights), count, duplicates))


@pytest.mark.parametrize("op", SAMPLERS)
def test_weights_that_are_fed_are_checked_on_each_run(op):
    runner = session(sampler(op, fed("weights", (4,), ()), 3, False))
    for weights, message in [([1, 2, 3, -4], "finite_and_not_negative"), ([1, 2, 0, 0], "too_few_classes")]:
        with pytest.raises(Exception, match=message):
            runner.run({"weights": np.float32(weights)})
    with pytest.raises(UnsupportedError, match="dynamic axes"):
        export(sampler(op, fed("weights", (4,)), 3, False))
