import json
import pickle

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_matrix

import cntk2onnx as C
from cntk2onnx.formats.v2 import writer
from tests.doc_examples import run_examples


def network(width=4):
    """Dropout draws from a seed that differs each time this is called."""
    x, y = C.input_variable(3, name="x"), C.input_variable(2, name="y")
    w, v = (
        C.parameter((3, width), C.normal(1, seed=1), name="w"),
        C.parameter((width, 2), C.normal(1, seed=2), name="v"),
    )
    scale, bias = C.parameter(width, 1, name="scale"), C.parameter(width, 0, name="bias")
    running = C.constant(0, width, name="mean"), C.constant(0, width, name="variance")
    hidden = C.batch_normalization(
        C.times(x, w), scale, bias, *running, False, running_count=C.constant(0, name="count")
    )
    z = C.times(C.dropout(C.tanh(hidden), 0.3), v, name="z")
    return C.combine([z, C.cross_entropy_with_softmax(z, y), C.classification_error(z, y)])


def trainer_of(model, learner=lambda p: C.adam(p, [0.05, 0.01], 0.9, epoch_size=25)):
    z, *criteria = model.outputs
    return C.Trainer(z.owner, tuple(criteria), learner(model.parameters))


def batch(step):
    x = np.random.default_rng(step).normal(size=(5, 3)).astype(np.float32)
    return {"x": x, "y": np.eye(2, dtype=np.float32)[(x[:, 0] > 0).astype(int)]}


def train(trainer, steps):
    for step in steps:
        trainer.train_minibatch(batch(step))
    return trainer


def values(model):
    return {x.name: x.value for x in (*model.parameters, *model.constants) if x.name}


def quadratic(learner=lambda p: C.sgd(p, 0.25)):
    """The loss is (w - x)^2 / 2, so a step at the rate r moves w a share r of the way to the mean of x."""
    x, w = C.input_variable((), name="x"), C.parameter((), 0, name="w")
    return C.Trainer(None, C.square(w - x) / 2, learner([w])), w


@pytest.mark.parametrize("source", ["built", "loaded", "same"])
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, source):
    model = network()
    model.save(tmp_path / "start.model")
    trainer = train(trainer_of(model), range(3))
    trainer.parameter_learners[0].reset_learning_rate(C.learning_parameter_schedule([0.03, 0.02, 0.1], epoch_size=10))
    trainer.save_checkpoint(tmp_path / "checkpoint", {"step": np.int64(3)})
    train(trainer, range(3, 8))
    expected = values(model), trainer.previous_minibatch_loss_average

    if source != "same":
        model = network() if source == "built" else C.load_model(tmp_path / "start.model")
        trainer = trainer_of(model, lambda p: C.adam(p[::-1], 0.7, 0.9))
    assert trainer.restore_from_checkpoint(tmp_path / "checkpoint") == {"step": 3}
    train(trainer, range(3, 8))
    np.testing.assert_equal((values(model), trainer.previous_minibatch_loss_average), expected)
    assert trainer.total_number_of_samples_seen == 40


def test_each_step_draws_a_new_mask():
    trainer = trainer_of(network(), lambda p: C.sgd(p, 0))
    assert len({train(trainer, [0]).previous_minibatch_loss_average for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: trainer_of(network(5)), r"float32 \(4, 2\) for 'v', which is float32 \(5, 2\)"),
        (lambda: trainer_of(network(), lambda p: C.sgd(p, 0.1)), "another kind of learner"),
        (lambda: quadratic()[0], "1 random nodes, and the trainer has 0"),
    ],
)
def test_a_checkpoint_of_something_else_changes_nothing(tmp_path, other, cause):
    train(trainer_of(network()), [0]).save_checkpoint(tmp_path / "checkpoint")
    trainer = other()
    before = values(trainer.loss_function)
    with pytest.raises(C.GraphError, match=cause):
        trainer.restore_from_checkpoint(tmp_path / "checkpoint")
    np.testing.assert_equal(values(trainer.loss_function), before)


def test_files_that_are_no_checkpoints_are_refused(tmp_path):
    trainer, path = quadratic()[0], tmp_path / "checkpoint.npz"
    for damaged in (tmp_path / "checkpoint.npz.ckp", path):
        trainer.save_checkpoint(path)
        for content in (b"", damaged.read_bytes()[:-30], pickle.dumps({}), b"PK\x03\x04"):
            damaged.write_bytes(content)
            with pytest.raises(C.FormatError, match="checkpoint"):
                trainer.restore_from_checkpoint(path)
    header = json.dumps({"format": "cntk2onnx checkpoint", "version": 2}).encode()
    np.savez(path, header=np.frombuffer(header, np.uint8))
    with pytest.raises(C.FormatError, match="version 2"):
        trainer.restore_from_checkpoint(path)


def test_a_failed_save_keeps_the_old_checkpoint(tmp_path):
    trainer, path = quadratic()[0], tmp_path / "checkpoint"
    trainer.save_checkpoint(path, {"epoch": 1})
    with pytest.raises(C.Error, match="unlike this object"):
        trainer.save_checkpoint(path, {"epoch": object()})
    assert trainer.restore_from_checkpoint(path) == {"epoch": 1}
    assert sorted(x.name for x in tmp_path.iterdir()) == ["checkpoint", "checkpoint.ckp"]


def test_eval_save_and_convert_see_the_tuned_values(tmp_path):
    model = network()
    z, x, before = model.outputs[0].owner, batch(9)["x"], values(model)
    z.eval(x)
    train(trainer_of(model, lambda p: C.sgd([each for each in p if each.name != "w"], 0.1)), range(3))
    now = values(model)
    assert [name for name in now if np.array_equal(now[name], before[name])] == ["w"]

    normalized = (x @ now["w"] - now["mean"]) / np.sqrt(now["variance"] + 1e-5)
    expected = np.tanh(normalized * now["scale"] + now["bias"]) @ now["v"]
    z.save(tmp_path / "tuned.model")
    for result in (
        z.eval(x),
        C.load_model(tmp_path / "tuned.model").eval(x),
        C.Session(C.convert(z)).run({"x": x})["z"],
    ):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_step_sees_a_value_that_was_set_and_returns_outputs_from_before_it():
    trainer, w = quadratic()
    trainer.train_minibatch(np.float32([4, 12]))
    assert (w.value, trainer.previous_minibatch_loss_average, trainer.previous_minibatch_sample_count) == (2, 40, 2)
    w.value = 4
    updated, outputs = trainer.train_minibatch(np.float32([8]), outputs=[trainer.loss_function.output])
    assert (updated, outputs[trainer.loss_function].tolist(), w.value) == (True, [8], 5)


def test_bad_or_empty_data_changes_nothing():
    trainer, w = quadratic()
    with pytest.raises(ValueError, match="'x'"):
        trainer.train_minibatch(np.ones((2, 3), np.float32))
    assert not trainer.train_minibatch({})
    assert (w.value, trainer.total_number_of_samples_seen) == (0, 0)


def test_a_loss_without_dynamic_axes_counts_the_frames_under_it():
    x, w = C.sequence.input_variable(1, np.float64), C.parameter(1, 0, np.float64)
    trainer = C.Trainer(None, C.reduce_sum(w * x, C.Axis.all_axes()), C.sgd([w], 1))
    trainer.train_minibatch([np.array([[1.0], [2.0]]), np.array([[6.0]])])
    assert (trainer.previous_minibatch_sample_count, w.value.tolist()) == (3, [-3])


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(1, 3), st.floats(0.1, 0.9)), min_size=1, max_size=3), st.integers(1, 4))
def test_the_graph_follows_the_schedule(pairs, epoch_size):
    trainer, w = quadratic(lambda p: C.sgd(p, pairs, epoch_size=epoch_size))
    rates = [rate for epochs, rate in pairs for _ in range(epochs * epoch_size)]
    for rate in [*rates, rates[-1]]:
        assert trainer.parameter_learners[0].learning_rate() == rate
        w.value = 0
        trainer.train_minibatch(np.float32([1]))
        assert w.value == pytest.approx(rate)


def test_the_exported_step_goes_on_like_the_trainer():
    model = network()
    trainer = train(trainer_of(model), range(2))
    exported = trainer.export_step()
    onnx.checker.check_model(exported, full_check=True)
    step = C.Session(exported)
    for number in range(2, 8):
        report = step.run(batch(number))
        assert report["loss_average"] == pytest.approx(train(trainer, [number]).previous_minibatch_loss_average)
    for name in ("w", "v", "mean"):
        np.testing.assert_allclose(step.save_state()[name], values(model)[name], atol=1e-6)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda w: C.sgd([], 0.1), "at least one parameter"),
        (lambda w: C.sgd([w, w], 0.1), "must not repeat"),
        (lambda w: C.sgd([C.constant(1)], 0.1), "only parameters"),
        (lambda w: C.sgd([C.parameter(1, dtype=np.float16)], 0.1), "float16"),
        (lambda w: C.sgd([w], np.inf), "must be finite"),
        (lambda w: C.sgd([w], []), "a schedule is"),
        (lambda w: C.rmsprop([w], 0.1, 0.9, 0.5, 0.5, 1, 0.1), "1 < inc"),
        (lambda w: C.sgd([w], 0.1).update({w: np.ones(2)}, 1), r"gradient of the shape \(1,\)"),
        (lambda w: C.universal(lambda p, g: g[0] * 2, [w]), "does not use"),
        (lambda w: C.momentum_sgd([w], 0.1, 700), "time constant"),
        (lambda w: C.Trainer(None, w * w, [C.sgd([w], 0.1), C.sgd([w], 0.1)]), "2 learners"),
        (lambda w: C.Trainer(None, w * w, C.sgd([C.parameter(1)], 0.1)), "not part of the model"),
        (lambda w: C.Trainer(None, w * w, C.sgd([w], 0.1)).test_minibatch({}), "no metric"),
        (lambda w: C.Evaluator(w * C.input_variable(1)).test_minibatch({}), "is empty"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(C.Error, match=cause):
        make(C.parameter(1))


def test_the_names_are_also_in_cntks_modules():
    assert (C.learners.adam, C.train.Trainer, C.train.trainer.Trainer) == (C.adam, C.Trainer, C.Trainer)


def test_the_manual_learns_with_sampled_softmax(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("training.md")
    assert names["error_before"] > 0.8
    assert names["error_after"] < 0.1
    logits = C.Session("tuned.onnx").run({"words": [np.array([0, 7, 14])]})["logits"]
    assert logits[0].argmax(1).tolist() == [7, 14, 21]
    assert names["line_error"] < 0.01 < names["history"].epoch_summaries[0].metric
    assert names["later"][0].item() == 7
    assert names["report"]["metric_average"] < 0.1
    assert 0 < abs(names["tuned_table"] - names["table"].value).max() < 0.2


def test_a_checkpoint_is_a_model_with_cntks_outputs(tmp_path):
    model = network()
    train(trainer_of(model), range(2)).save_checkpoint(tmp_path / "run")
    saved = C.load_model(tmp_path / "run")
    assert [x.name for x in saved.outputs] == ["z", "", "aggregateLoss", "", "aggregateEvalMetric"]
    np.testing.assert_equal(values(saved), values(model))


def test_values_that_were_read_or_cloned_survive_later_steps():
    model = network()
    z, trainer, x = model.outputs[0].owner, train(trainer_of(model), range(3)), batch(9)["x"]
    frozen, (state, before) = z.clone("freeze"), z.forward(x, keep_for_backward=[z])
    ones = np.ones_like(before[z])
    expected = z.eval(x), z.backward(state, ones, model.parameters)
    train(trainer, range(4))
    np.testing.assert_allclose(frozen.eval(x), expected[0], atol=0.05)  # `forward` has moved the running statistics.
    np.testing.assert_equal(z.backward(state, ones, model.parameters), expected[1])


def test_a_failed_step_changes_nothing():
    index, w = C.input_variable((), name="index"), C.parameter(3, 1)
    trainer = C.Trainer(None, C.gather(w, index), C.momentum_sgd([w], 1, 0.5, unit_gain=False))
    for _ in range(2):
        trainer.train_minibatch(np.float32([0]))
        with pytest.raises(ValueError, match="failed"):
            trainer.train_minibatch(np.float32([3]))
    assert (w.value.tolist(), trainer.total_number_of_samples_seen) == ([-1.5, 1, 1], 2)


@settings(max_examples=5)
@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=5), min_size=2, max_size=4), st.booleans())
def test_a_large_table_changes_only_where_it_was_read(minibatches, gathered):
    table, expected = C.parameter((2**14, 4), 1), np.ones((2**14, 4), np.float32)
    word = C.input_variable(())
    rows = C.gather(table, word) if gathered else C.times(C.one_hot(word, 2**14), table)
    trainer, copies = C.Trainer(None, C.reduce_sum(C.square(rows)), C.sgd([table], 0.125, minibatch_size=1)), []
    for step, words in enumerate(minibatches):
        trainer.train_minibatch(np.float32(words) * 1000)
        np.subtract.at(expected, np.array(words) * 1000, expected[np.array(words) * 1000] / 4)
        if step % 2 == 0:
            copies.append((rows.clone("freeze").constants[0], expected.copy()))
    for variable, value in [(table, expected), *copies]:
        np.testing.assert_allclose(variable.value, value, atol=1e-6)


def test_update_takes_gradients_from_anywhere():
    w = C.parameter(2, 0)
    learner = C.momentum_sgd([w], [1, 0.5], 0.5, unit_gain=False)
    assert learner.update({w: np.float32([4, 8])}, 4, is_sweep_end=True)
    learner.update({w: C.NDArrayView.from_dense(np.float32([2, 2]))}, 1)
    assert (w.value.tolist(), learner.total_number_of_samples_seen) == ([-2.5, -4], 5)


def test_noise_has_its_size_and_resumes():
    w = C.parameter(10_000, 0)
    learner = C.sgd([w], 1, gaussian_noise_injection_std_dev=0.5)
    checkpoint, steps = learner.create_checkpoint(), []
    for step in range(3):
        w.value = np.zeros(10_000)
        if step == 2:
            learner.restore_from_checkpoint(checkpoint)
        learner.update({w: np.zeros(10_000)}, 1)
        steps.append(w.value)
    assert steps[0].std() == pytest.approx(0.5, rel=0.03)
    assert abs(np.corrcoef(steps[0], steps[1])[0, 1]) < 0.04
    np.testing.assert_array_equal(steps[0], steps[2])


def test_an_exported_step_follows_sweeps_and_rests():
    step = C.Session(quadratic(lambda p: C.momentum_sgd(p, [0.5, 0.25, 0, 1], 0))[0].export_step())
    reached = []
    for _ in range(4):
        step.run({"x": np.float32([8]), "sweep_end": 1})
        reached.append(step.save_state()["w"].item())
    assert reached == [4, 5, 5, 5]


def test_sparse_data_for_a_dense_input_is_gathered_but_trains_as_dense_data():
    results = []
    for prepare in (np.asarray, csr_matrix):
        x, table = C.sequence.input_variable(100), C.parameter((100, 2), 1)
        trainer = C.Trainer(None, C.square(C.times(x, table)), C.momentum_sgd([table], 0.1, 0.5))
        for words in ([3, 3, 7], [7, 9]):
            trainer.train_minibatch([prepare(np.eye(100, dtype=np.float32)[words])])
        results.append(table.value)
        assert any(request.fed_sparse for request in trainer._programs._programs) == (prepare is csr_matrix)
    np.testing.assert_allclose(*results, rtol=1e-6)


def test_a_graph_that_no_model_file_can_hold_still_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_is_foreign", lambda function: function.op == "Tanh")
    model = network()
    trainer = train(trainer_of(model), range(2))
    with pytest.warns(UserWarning, match="without its graph"):
        trainer.save_checkpoint(tmp_path / "run")
    resumed = trainer_of(other := network())
    resumed.restore_from_checkpoint(tmp_path / "run")
    train(trainer, [2]), train(resumed, [2])
    np.testing.assert_equal(values(other), values(model))


def test_a_universal_learner_resumes_with_what_it_remembers(tmp_path):
    def with_momentum(parameters, gradients):
        velocity = C.constant(0)
        return C.assign(parameters[0], parameters[0] - C.assign(velocity, velocity / 2 + gradients[0] / 4))

    reached = []
    for resume in (False, True):
        trainer, w = quadratic(lambda p: C.universal(with_momentum, p))
        if resume:
            trainer.restore_from_checkpoint(tmp_path / "run")
        trainer.train_minibatch(np.float32([8]))
        trainer.save_checkpoint(tmp_path / "run")
        reached.append(w.value)
    assert reached == [2, 4.5]


def test_a_checkpoint_has_its_outputs_in_cntks_places_when_the_loss_is_also_the_metric(tmp_path):
    z = C.times(C.input_variable(2), C.parameter((2, 2)), name="z")
    loss = C.reduce_sum(z, name="loss")
    C.Trainer(z, (loss, loss), C.sgd(z.parameters, 0.1)).save_checkpoint(tmp_path / "model")
    names = [x.name for x in C.load_model(tmp_path / "model").outputs]
    assert names == ["z", "loss", "aggregateLoss", "loss", "aggregateEvalMetric"]
    assert [x.name for x in C.convert(tmp_path / "model").graph.output] == ["z"]
