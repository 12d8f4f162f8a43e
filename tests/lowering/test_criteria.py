"""Expected values are textbook definitions, or literals that CNTK 2.7 computed."""

import functools
import itertools

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from cntk2onnx import GraphError, Session, convert
from tests.plain_graphs import SEQUENCE, combine, fed, node, stored

BLANK = 2
SEED = {"y_gradient": np.float64(1)}


def session(output, **options):
    model = convert(combine(output), outputs=[output], **options)
    onnx.checker.check_model(model, full_check=True)
    return Session(model)


def sequences(name, size, dtype=np.float64):
    return fed(name, (size,), SEQUENCE, dtype)


@functools.cache
def ctc(delay=-1, blank=BLANK, gradients=(), dtype=np.float64):
    graph = node("LabelsToGraph", sequences("labels", 3, dtype))
    loss = node("ForwardBackward", graph, sequences("z", 3, dtype), name="y", BlankTokenId=blank, DelayConstraint=delay)
    return session(loss, gradients=gradients)


def marked(starts):
    """A label that starts at each frame, or None."""
    return np.array([np.eye(3)[0] if label is None else 2 * np.eye(3)[label] for label in starts])


def ctc_by_enumeration(starts, z):
    wanted, p = [label for label in starts if label is not None], softmax(z, axis=1)
    paths = itertools.product(range(3), repeat=len(z))
    fitting = [path for path in paths if [k for k, _ in itertools.groupby(path) if k != BLANK] == wanted]
    return -np.log(sum(p[range(len(z)), path].prod() for path in fitting)) if fitting else 1e11


@given(st.lists(st.lists(st.sampled_from([None, None, 0, 1]), min_size=1, max_size=5), min_size=1, max_size=3))
def test_ctc_sums_over_all_alignments(batch):
    rng = np.random.default_rng(0)
    z = [rng.normal(size=(len(starts), 3)) for starts in batch]
    result = ctc().run({"labels": list(map(marked, batch)), "z": z})["y"]
    np.testing.assert_allclose(result, sum(map(ctc_by_enumeration, batch, z)), rtol=1e-9)


@pytest.mark.parametrize(("delay", "expected"), [(-1, 2.8387842), (0, 2.9665720), (1, 2.8863726), (3, 2.8862734)])
@pytest.mark.parametrize("blank", [BLANK, 2**64 - 1])
def test_ctc_delay_constraint_as_in_cntk(delay, expected, blank):
    z, labels = np.sin(np.arange(21)).reshape(7, 3) * 2, marked([0, None, 1, None, None, 0, None])
    result = ctc(delay, blank, dtype=np.float32).run({"labels": [labels], "z": [z]})["y"]
    np.testing.assert_allclose(result, expected, rtol=2e-6)


@pytest.mark.parametrize("delay", [-1, 1])
def test_ctc_gradient_matches_finite_differences(delay):
    labels = list(map(marked, [[0, None, 0, 1, None, None], [1], [None, None], [None, 1, 0]]))
    z = np.random.default_rng(0).normal(size=(12, 3))

    def feed(frames):
        return {"labels": labels, "z": np.split(frames, [6, 7, 9])}

    gradient = ctc(delay, gradients=("z",)).run(feed(z) | {"y_gradient": np.float64(0.5)})["z_gradient"]
    steps = 1e-6 * np.eye(z.size).reshape(-1, *z.shape)
    differences = [(ctc(delay).run(feed(z + h))["y"] - ctc(delay).run(feed(z - h))["y"]) / 2e-6 for h in steps]
    np.testing.assert_allclose(np.concatenate(list(gradient)).ravel(), 0.5 * np.array(differences), atol=1e-8)


def test_labels_that_cannot_fit_cost_what_they_do_in_cntk_and_pass_no_gradient():
    result = ctc(gradients=("z",)).run({"labels": [marked([0, 0])], "z": [np.ones((2, 3))]} | SEED)
    assert result["y"] == 1e11
    assert not result["z_gradient"][0].any()


def test_blank_outside_the_classes_is_refused():
    with pytest.raises(GraphError, match="blank token 3"):
        ctc(blank=3)


@functools.cache
def edit_distance(penalties, squash, ignored):
    attributes = dict(zip(("SubstitutionPenalty", "DeletionPenalty", "InsertionPenalty"), penalties, strict=True))
    attributes |= {"SquashInputs": squash, "TokensToIgnore": list(ignored)}
    return session(node("EditDistanceError", sequences("a", 4), sequences("b", 4), name="y", **attributes))


def edits_by_recursion(a, b, substitution, deletion, insertion):
    @functools.cache
    def best(i, j):
        if not (i and j):
            return i * deletion + j * insertion, i + j
        if a[i - 1] == b[j - 1]:
            return best(i - 1, j - 1)
        moves = ((best(i - 1, j - 1), substitution), (best(i, j - 1), insertion), (best(i - 1, j), deletion))
        return min(((cost + penalty, count + 1) for (cost, count), penalty in moves), key=lambda cell: cell[0])

    return best(len(a), len(b))[1]


@pytest.mark.parametrize("settings", [((1, 1, 1), False, ()), ((3, 1, 2), True, (0,)), ((2, 0, 1), False, (0, 1))])
@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=9), max_size=3))
def test_edit_distance_counts_the_edits_of_the_cheapest_way(settings, batch):
    penalties, squash, ignored = settings
    a, b = ([[pair[side] for pair in pairs] for pairs in [*batch, [(2, 3)]]] for side in (0, 1))

    def counted(tokens):
        return [k for k in ([k for k, _ in itertools.groupby(tokens)] if squash else tokens) if k not in ignored]

    edits = sum(edits_by_recursion(counted(x), counted(y), *penalties) for x, y in zip(a, b, strict=True))
    result = edit_distance(*settings).run({"a": [np.eye(4)[x] for x in a], "b": [np.eye(4)[x] for x in b]})["y"]
    np.testing.assert_allclose(result, edits * sum(map(len, b)) / sum(len(counted(y)) for y in b))


@functools.cache
def ranker(op, gradients=()):
    inputs = (fed(name, (1,), dtype=np.float64) for name in ("scores", "gains", "ids"))
    return session(node(op, *inputs, name="y"), gradients=gradients)


def ndcg(gains, order, depth=None):
    ideal, reached = ((x / np.log(2 + np.arange(len(x))))[:depth].sum() for x in (gains, gains[order]))
    return reached / ideal if ideal else 0


def lambdas(scores, gains, order):
    """Burges (2010): each pair pulls by the change in NDCG that swapping it would make."""
    result = np.zeros(len(scores))
    for i, j in itertools.combinations(range(len(scores)), 2):
        swapped = np.where(order == i, j, np.where(order == j, i, order))
        pull = abs(ndcg(gains, swapped) - ndcg(gains, order)) / (1 + np.exp(scores[i] - scores[j]))
        result[[i, j]] += -pull, pull
    return result


documents = st.lists(st.tuples(st.integers(-2, 2), st.sampled_from([0, 1, 3, 7])), min_size=1, max_size=6)


@given(st.lists(documents, min_size=1, max_size=4))
def test_ranking_criteria_with_ties_and_reused_ids(batch):
    queries = []
    for rows in batch:
        scores, gains = np.array(sorted(rows, key=lambda row: -row[1]), float).T
        queries.append((scores, gains, np.lexsort((gains, -scores))))
    columns = {
        "scores": [scores for scores, _, _ in queries],
        "gains": [gains for _, gains, _ in queries],
        "ids": [np.full(len(rows), i % 2) for i, rows in enumerate(batch)],
    }
    feed = {name: np.concatenate(parts, dtype=float)[:, None] for name, parts in columns.items()}
    scale = 100 * len(feed["ids"])

    at_1 = np.mean([ndcg(gains, order, 1) for _, gains, order in queries])
    np.testing.assert_allclose(ranker("NDCG").run(feed)["y"], scale * at_1)
    result = ranker("LambdaRank", ("scores",)).run(feed | {"y_gradient": np.float64(0.25)})
    whole = np.mean([ndcg(gains, order) for _, gains, order in queries])
    np.testing.assert_allclose(result["y"], scale * (1 - whole), atol=1e-9)
    expected = np.concatenate([lambdas(*query) for query in queries])
    np.testing.assert_allclose(result["scores_gradient"][:, 0], expected, atol=1e-12)


def test_lambda_rank_pairs_documents_only_within_their_query():
    """All pairs of this batch would need 80 GB."""
    rows = np.arange(100_000.0)[:, None]
    feed = {"scores": np.zeros_like(rows), "gains": 1 - rows % 2, "ids": rows // 2}
    gradient = ranker("LambdaRank", ("scores",)).run(feed | SEED)["scores_gradient"]
    np.testing.assert_allclose(gradient, (2 * (rows % 2) - 1) * (1 - np.log(2) / np.log(3)) / 2)


def negative_samples(a, b, shift, count):
    return session(node("CosDistanceWithNegativeSamples", a, b, stored(shift), stored(count), name="y"))


def test_negative_samples_are_the_following_rows():
    angles = np.array([0, 0.5, 2])
    vectors = np.stack([np.cos(angles), np.sin(angles)], 1)
    result = negative_samples(fed("a", (2,)), fed("b", (2,)), 2, 3).run({"a": 3 * vectors, "b": vectors / 2})["y"]
    partners = (np.arange(3)[:, None] + [0, 2, 3, 4]) % 3
    np.testing.assert_allclose(result, np.cos(angles[:, None] - angles[partners]), atol=1e-6)


def test_negative_samples_of_sequences_follow_cntks_minibatch_layout():
    angles = np.arange(10) / 4
    frames = np.split(np.stack([np.cos(angles), np.sin(angles)], 1), [4, 5, 8])
    result = negative_samples(sequences("a", 2), sequences("b", 2), 1, 2).run({"a": frames, "b": frames})["y"]
    expected = [
        [1] * 10,
        [0.5403, 0.5403, 0.5403, 0.5403, 0.5403, 0.5403, 0, 0, -0.17825, -0.17825],
        [-0.41615, -0.41615, 0, 0, 0.73169, 0.73169, 0.73169, -0.17825, 0.73169, 0.73169],
    ]
    np.testing.assert_allclose(np.concatenate(list(result)).T, expected, atol=1e-5)


def test_logistic_scales_its_weights_for_the_value_only():
    loss = node("Logistic", *(fed(name, (1,)) for name in "ptw"), name="y")
    feed = {"p": [[0.2], [0.7], [0.9]], "t": [[1], [0], [0.3]], "w": [[1], [3], [0.5]]}
    result = session(loss, gradients=["p"]).run({name: np.array(x) for name, x in feed.items()} | SEED)
    np.testing.assert_allclose(result["y"], 3.8405075, rtol=1e-6)
    np.testing.assert_allclose(result["p_gradient"][:, 0], [-5, 10, 0.5882352], rtol=1e-6)
