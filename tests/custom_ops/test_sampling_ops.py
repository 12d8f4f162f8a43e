import functools
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException
from scipy import stats

from cntk2onnx_custom_ops import SAMPLING
from tests.custom_op_models import run_op

run = functools.partial(run_op, SAMPLING)
RNG, KEY = [7, 0], 3
WEIGHTS = np.array([1.0, 0, 3, 4, 2, 10])
SIGNIFICANCE = 1e-3
DTYPES = [np.float16, np.float32, np.float64]
DISTRIBUTIONS = {"Uniform": (-1, 3), "Normal": (2, 3), "Gumbel": (1, 2), "Bernoulli": (0.25,)}


def test_mix_gives_the_published_splitmix64_sequence():
    states = np.arange(1, 4, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    outputs = run("Mix", states.view(np.int64)).view(np.uint64)
    assert outputs.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=3, max_size=3))
def test_any_state_repeats_its_draws_strictly_inside_the_unit_interval(state):
    draws = run("Unit", state[:2], state[2], [50])
    assert 0 < draws.min() < draws.max() < 1
    np.testing.assert_array_equal(run("Unit", state[:2], state[2], [5, 10]).ravel(), draws)


def test_neighbouring_states_and_keys_share_nothing():
    size = 5000
    states = itertools.product([0, 1, 2, 2**24, 2**24 + 1], [0, 1, 2], [0, 1, 2])
    streams = np.array([run("Unit", [seed, offset], key, [size]) for seed, offset, key in states])
    assert len(np.unique(streams)) == streams.size
    correlations = np.corrcoef(np.vstack([streams[:, 1:], streams[:, :-1]]))
    assert np.abs(np.triu(correlations, 1)).max() < 5 / np.sqrt(size)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "law"), [("Uniform", stats.uniform(-1, 4)), ("Normal", stats.norm(2, 3)), ("Gumbel", stats.gumbel_r(1, 2))]
)
def test_continuous_distributions(name, law, dtype):
    draws = run(name, RNG, KEY, [100_000], *map(dtype, DISTRIBUTIONS[name]))
    assert stats.kstest(draws, law.cdf).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("mean", [0.0, 0.001, 0.3, 1.0])
def test_bernoulli(mean):
    draws = run("Bernoulli", RNG, KEY, [100_000], mean)
    assert set(draws) <= {0, 1}
    assert stats.binomtest(int(draws.sum()), draws.size, mean).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_draws_have_the_shape_and_type_asked_for(name, dtype):
    for shape in [(), (0,), (3, 0), (2, 1, 3)]:
        draws = run(name, RNG, KEY, np.array(shape, np.int64), *map(dtype, DISTRIBUTIONS[name]))
        assert (draws.shape, draws.dtype) == (shape, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_uniform_never_rounds_up_to_its_upper_end(dtype):
    high = dtype(1 + 4 * np.finfo(dtype).eps)
    assert run("Uniform", RNG, KEY, [1000], dtype(1), high).max() < high


@pytest.mark.parametrize("dtype", DTYPES)
def test_sample_follows_the_weights(dtype):
    counts = np.bincount(run("Sample", RNG, KEY, WEIGHTS.astype(dtype), 20_000), minlength=6)
    assert counts[1] == 0
    assert stats.chisquare(counts[WEIGHTS > 0], WEIGHTS[WEIGHTS > 0] * 1000).pvalue > SIGNIFICANCE


@given(st.lists(st.booleans(), min_size=1, max_size=70).filter(any))
def test_samples_reach_exactly_the_classes_with_weight(has_weight):
    weights, classes = np.array(has_weight, float), np.flatnonzero(has_weight).tolist()
    assert np.unique(run("Sample", RNG, KEY, weights, 2000)).tolist() == classes
    assert sorted(run("SampleDistinct", RNG, KEY, weights, len(classes))) == classes


def test_distinct_samples_have_the_law_and_order_of_rejection_sampling():
    p, runs = WEIGHTS / WEIGHTS.sum(), 4000
    pairs = [tuple(run("SampleDistinct", [7, offset], KEY, WEIGHTS, 2)) for offset in range(runs)]
    law = {(a, b): p[a] * p[b] / (1 - p[a]) for a, b in itertools.permutations(np.flatnonzero(p), 2)}
    assert set(pairs) == set(law)
    assert stats.chisquare([pairs.count(x) for x in law], [runs * x for x in law.values()]).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("dtype", DTYPES)
def test_frequency_with_duplicates_is_the_expected_count(dtype):
    np.testing.assert_array_equal(run("Frequency", WEIGHTS.astype(dtype), 40), 2 * WEIGHTS.astype(dtype), strict=True)


def mean_tries(weights, count, offset):
    """Recover the number of tries from the frequencies, which must all imply the same."""
    frequencies = run("FrequencyDistinct", [7, offset], KEY, weights, count)
    assert not frequencies[weights == 0].any()
    legible = (weights > 0) & (frequencies < 0.9999)
    tries = np.log1p(-frequencies[legible]) / np.log1p(-weights[legible] / weights.sum())
    np.testing.assert_allclose(tries, tries[0], rtol=1e-9)
    return tries[0]


def test_tries_are_distributed_as_the_mean_of_ten_rejection_samplers():
    runs = 1500
    draws = np.random.default_rng(0).choice(6, (runs, 10, 80), p=WEIGHTS / WEIGHTS.sum())
    seen = np.logical_or.accumulate(draws[..., None] == np.arange(6), axis=2).sum(-1)
    expected = ((seen < 3).sum(-1) + 1).sum(-1)
    totals = np.array([10 * mean_tries(WEIGHTS, 3, offset) for offset in range(runs)])
    np.testing.assert_allclose(totals, totals.round())
    assert stats.ks_2samp(totals.round(), expected).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("rest", [1e-6, 1e-30])
def test_a_dominant_class_costs_nothing(rest):
    weights = np.array([rest / 100] * 100 + [1 - rest])
    sample = run("SampleDistinct", RNG, KEY, weights, 50)
    assert sample[0] == 100
    assert len(set(sample)) == 50
    # After the dominant class, the next takes a geometric number of tries.
    assert np.mean([mean_tries(weights, 2, offset) for offset in range(300)]) == pytest.approx(1 / rest, rel=0.08)


def test_rare_classes_keep_their_digits():
    weights = np.array([1, 1, 1e-9, 1e-20, 1e-40])
    np.testing.assert_allclose(run("FrequencyDistinct", RNG, KEY, weights, 1), weights / weights.sum(), rtol=1e-12)


def test_a_single_class_with_weight_is_always_included():
    assert run("FrequencyDistinct", RNG, KEY, np.float32([0, 5]), 1).tolist() == [0, 1]


def draw(name, weights, count):
    return run(name, weights, count) if name == "Frequency" else run(name, RNG, KEY, weights, count)


@pytest.mark.parametrize("name", ["Sample", "SampleDistinct", "Frequency", "FrequencyDistinct"])
def test_unusable_weights_fail_the_run(name):
    for weight in [-1e-30, np.nan, np.inf]:
        with pytest.raises((Fail, RuntimeException), match="weights_must_be_finite_and_not_negative"):
            draw(name, [1, 2, 3, weight], 2)
    with pytest.raises((Fail, RuntimeException), match="too_few_classes_have_weight"):
        draw(name, np.zeros(4), 2)


@pytest.mark.parametrize("name", ["SampleDistinct", "FrequencyDistinct"])
def test_classes_without_weight_do_not_count(name):
    with pytest.raises((Fail, RuntimeException), match="too_few_classes_have_weight"):
        draw(name, WEIGHTS, 6)
