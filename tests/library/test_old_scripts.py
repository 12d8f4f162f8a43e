"""Habits of CNTK's examples, of Keras' backend and of the add-on library cntkx. Real CNTK 2.7 behaves likewise."""

import numpy as np
import pytest

import cntk as C
import cntk2onnx


def test_the_forward_pass_of_a_linear_recurrence_runs_before_its_gradient_is_given():
    x = C.sequence.input_variable(1, needs_gradient=True)
    sums = C.layers.Recurrence(lambda h, frame: 0.5 * h + frame)(x)
    data = [np.ones((3, 1), np.float32), np.ones((2, 1), np.float32)]
    state, values = sums.forward({x: data}, [sums.output], {sums.output})
    gradients = sums.backward(state, {sums.output: data}, {x})
    np.testing.assert_allclose(np.concatenate(values[sums.output]).ravel(), [1, 1.5, 1.75, 1, 1.5])
    np.testing.assert_allclose(np.concatenate(gradients[x]).ravel(), [1.75, 1.5, 1, 1.5, 1])


def test_a_learnt_initial_state_takes_its_size_from_the_recurrence():
    start = C.Parameter(C.InferredDimension, init=2)
    x = C.sequence.input_variable(3)
    model = C.layers.Recurrence(C.plus, initial_state=start)(x)
    assert start.shape == (3,)
    np.testing.assert_allclose(model.eval({x: [np.ones((2, 3), np.float32)]})[0], [[3, 3, 3], [4, 4, 4]])
    cell_state = C.Parameter(C.InferredDimension, init=C.glorot_normal())
    C.layers.Recurrence(C.layers.GRU(4), initial_state=cell_state)(x)
    assert cell_state.shape == (4,)


def test_a_model_that_was_saved_unapplied_converts_with_the_shape_that_its_weights_imply(tmp_path):
    weights = np.arange(6, dtype=np.float32).reshape(3, 2)
    model = C.layers.Sequential([C.layers.Stabilizer(), C.layers.Embedding(weights=weights)])
    model.save(str(tmp_path / "model"))
    session = cntk2onnx.Session(tmp_path / "model")
    (result,) = session.run({model.placeholders[0].name: [np.eye(3, dtype=np.float32)]}).values()
    np.testing.assert_allclose(result[0], weights, rtol=1e-6)


def test_layers_that_disagree_imply_no_shape():
    x = C.placeholder(name="x")
    model = C.combine(C.times(x, C.parameter((3, 2))), C.times(x, C.parameter((4, 3, 2))))
    with pytest.raises(cntk2onnx.GraphError, match="the shape of 'x' is unknown"):
        cntk2onnx.convert(model)


def test_nothing_can_be_combined():
    assert not C.combine([]).find_all_with_name("gradient")


def test_keras_indexes_a_state_whose_axes_are_not_known_yet():
    x = C.sequence.input_variable(3)
    state = C.placeholder()
    C.set_global_option("align_axis", 1)
    try:
        part = C.sequence.past_value(state)[:, 1:]
    finally:
        C.set_global_option("align_axis", 0)
    assert part.replace_placeholders({state: x}).shape == (2,)


def test_a_trainer_splits_a_criterion_for_a_script():
    x = C.input_variable(1)
    loss, metric = C.Trainer._get_loss_metric(C.combine(x * 2, x * 3))
    assert [each.eval([[1]]).item() for each in (loss, metric)] == [2, 3]


def test_a_user_learner_lists_its_parameters_with_a_method():
    weight = C.parameter(2)
    learner = C.learners.UserLearner([weight], C.learning_parameter_schedule(1))
    assert list(learner.parameters()) == [weight]


def test_a_distributed_learner_does_not_print_its_rate(capsys):
    x = C.input_variable(1)
    loss = x * C.parameter(1)
    learner = C.data_parallel_distributed_learner(C.sgd(loss.parameters, C.learning_parameter_schedule(1)))
    C.Trainer(None, (loss, None), learner, C.logging.ProgressPrinter()).train_minibatch({x: np.ones((1, 1), "f")})
    assert "Learning rate" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("module", "name"),
    [("cntk", "os"), ("cntk.layers", "C"), ("cntk.logging", "time"), ("cntk.train.training_session", "sys")],
)
def test_a_star_import_brings_along_the_modules_that_cntks_does(module, name):
    names = {}
    exec(f"from {module} import *", names)
    assert names[name].__name__ == {"C": "cntk"}.get(name, name)


def test_the_compiled_module_is_an_attribute_of_the_package():
    assert C._cntk_py.is_random_seed_fixed() == C.cntk_py.is_random_seed_fixed()


def test_a_criterion_with_an_f_measure_is_traced_without_shapes_and_takes_its_data_as_a_list():
    @C.Function
    def criterion(output, target):
        return C.squared_error(output, target), C.losses.fmeasure(output, target)

    x, y = C.input_variable(2), C.input_variable(2)
    applied = criterion(x * C.parameter(2, init=1), y)
    data = [np.array([[0.75, 0.25]] * 3, np.float32), np.array([[1, 0]] * 3, np.float32)]
    assert applied.test(data).metric == pytest.approx(0.25)
    learner = C.sgd(applied.parameters, C.learning_parameter_schedule(0.1))
    assert applied.train(data, parameter_learners=[learner]).epoch_summaries[0].samples == 3


def test_the_private_helpers_of_learners_can_be_imported_but_say_what_to_use():
    from cntk.learners import _verify_momentum_type

    with pytest.raises(cntk2onnx.UnsupportedError, match="use adam"):
        _verify_momentum_type(0.9)


def test_a_cloned_value_gives_its_device_when_called():
    assert C.Value(np.ones((1, 1), np.float32)).deep_clone().device() == C.cpu()


def test_numpys_arithmetic_builds_ops():
    x, data = C.input_variable(2), np.float32([[1, -3]])
    model = np.add(np.square(np.subtract(1, x)), np.multiply(np.abs(x), np.negative(x))) + np.float32([1, 2]) * x
    np.testing.assert_array_equal(model.eval(data), [[0, 19]])
    with pytest.raises(TypeError):
        np.log(x)


def test_a_learner_counts_and_an_axis_tells_its_kind_with_methods():
    weight = C.parameter(1)
    learner = C.sgd([weight], 1)
    learner.update({weight: np.ones(1, np.float32)}, 4)
    assert (learner.total_number_of_samples_seen(), learner.total_number_of_minibatches_seen()) == (4, 1)
    assert learner.total_number_of_sweeps_seen() == 0
    assert C.data_parallel_distributed_learner(learner).parameters() == (weight,)
    assert [axis.is_dynamic_axis() for axis in (C.Axis.default_batch_axis(), C.Axis(0))] == [True, False]


def test_a_negative_rate_climbs_the_gradient():
    weight = C.parameter(init=np.float32([1, -3]))
    C.sgd([weight], -0.5).update({weight: np.ones(2, np.float32)}, 1)
    with pytest.raises(cntk2onnx.Error, match="L1 regularization needs"):
        C.sgd([weight], -0.5, l1_regularization_weight=0.5).update({weight: np.ones(2, np.float32)}, 1)
    assert weight.value.tolist() == [1.5, -2.5]


@pytest.mark.parametrize("criterion", [C.cross_entropy_with_softmax, C.classification_error])
def test_class_numbers_are_not_taken_for_one_hot_labels(criterion):
    with pytest.raises(ValueError, match="one_hot makes such labels"):
        criterion(C.input_variable(3), C.input_variable(1))


def test_a_variable_shows_the_name_of_its_own_sequence_axis():
    assert repr(C.sequence.input_variable(2, sequence_axis=C.Axis("q"), name="x")) == "Input('x', [#, q], [2])"


@pytest.mark.parametrize(
    ("make", "next_seed"),
    [
        (lambda weights: C.sgd(weights, 0.1), 1),
        (lambda weights: C.sgd(weights, 0.1, gaussian_noise_injection_std_dev=0.1), 1),
        (lambda weights: C.universal(lambda ws, gs: C.assign(ws[0], ws[0] - gs[0]), weights), 1),
        (lambda weights: C.learners.UserLearner(weights, C.learning_parameter_schedule(1)), 0),
    ],
)
def test_a_learner_takes_a_seed_so_that_later_models_start_as_in_cntk(make, next_seed):
    C.cntk_py.reset_random_seed(0)
    make([C.parameter(2)])
    assert C.dropout(C.input_variable(1), 0.5).attributes["rngSeed"] == next_seed


def test_a_normalization_that_is_applied_twice_updates_its_statistics_twice():
    x, layer = C.input_variable(1), C.layers.BatchNormalization(normalization_time_constant=-1)
    loss = layer(x) + layer(2 * x)
    C.Trainer(None, loss, C.sgd(loss.parameters, 0.1)).train_minibatch({x: np.float32([[1], [3]])})
    statistics = layer.aggregate_count, layer.aggregate_mean, layer.aggregate_variance
    assert [each.value.item() for each in statistics] == pytest.approx([4, (2 + 4) / 2, (2 + 8) / 2])
