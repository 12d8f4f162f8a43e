"""`training_session`, `Function.train` and `Function.test`, on a problem whose every step is known."""

import numpy as np
import pytest

import cntk as C
from cntk.train import shortcuts

DATA = np.arange(10, dtype=np.float32)[:, None]


class Diary(C.logging.ProgressWriter):
    def __init__(self):
        super().__init__()
        self.lines = []

    def write(self, key, value):
        self.lines.append((key, value))

    def on_write_training_summary(self, samples, updates, summaries, loss, metric, elapsed):
        self.lines.append(("trained", samples, updates, metric))

    def on_write_test_summary(self, samples, updates, summaries, metric, elapsed):
        self.lines.append(("tested", samples, updates, metric))


class Endless(C.io.MinibatchSourceFromData):
    def is_infinite(self):
        return True


def problem():
    """The loss is -w x, so a step at the rate 1 for a sample adds the sum of its data to w. The metric is x."""
    x, w = C.input_variable(1, name="x"), C.parameter(1, 0)
    return C.combine([-w * x, x + 0]), w, C.sgd([w], 1, minibatch_size=1)


def test_duties_come_at_their_frequencies_and_at_the_end():
    (criterion, w, learner), diary, rounds = problem(), Diary(), []
    C.training_session(
        C.Trainer(None, criterion, learner, diary),
        (DATA,),
        C.minibatch_size_schedule([2, 5], 10),
        None,
        progress_frequency=(1, C.DataUnit.sweep),
        max_samples=23,
        cv_config=C.CrossValidationConfig(DATA[:5], 20, 2, lambda *args: rounds.append(args), criterion=criterion),
        test_config=C.TestConfig(DATA[5:], criterion=criterion),
    ).train()
    assert w.value == 45 + 45 + 3
    assert rounds == [(0, 2, 5, 3), (1, 2, 5, 3)]
    assert diary.lines == [
        ("Learning rate per 1 samples", 1),
        ("trained", 10, 5, 45),
        ("trained", 10, 2, 45),
        ("tested", 5, 3, 10),
        ("tested", 5, 3, 10),
        ("tested", 5, 1, 35),
    ]


def test_a_callback_stops_the_training():
    criterion, w, learner = problem()
    stop = C.CrossValidationConfig(frequency=4, callback=lambda index, *_: index < 1)
    result = shortcuts.train(criterion, DATA, 2, parameter_learners=learner, callbacks=[stop], max_epochs=5)
    assert w.value == DATA[:8].sum()
    assert result.epoch_summaries[-1].samples == 8


@pytest.mark.parametrize("preserve_all", [False, True])
def test_a_new_session_goes_on_from_the_latest_checkpoint(tmp_path, preserve_all):
    path = tmp_path / "models" / "run"
    for max_samples in (6, 13):
        criterion, w, learner = problem()
        checkpoints = C.CheckpointConfig(path, 3, preserve_all=preserve_all)
        shortcuts.train(criterion, DATA, 3, parameter_learners=learner, callbacks=checkpoints, max_samples=max_samples)
        assert C.load_model(path).parameters[0].value == w.value
        if preserve_all:
            path.unlink()
    assert w.value == 45 + 3


def test_function_test_averages_the_metric():
    result = shortcuts.test(problem()[0], DATA, 3)
    assert (result.metric, result.samples) == (4.5, 10)


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda f, learner: shortcuts.test(f, Endless({"x": DATA}), streams=["x"]), "limited number"),
        (lambda f, learner: shortcuts.train(f, (DATA, DATA), parameter_learners=learner), "a tuple of as many"),
        (lambda f, learner: shortcuts.train(f, DATA, 0, parameter_learners=learner), "above 0"),
        (lambda f, learner: C.CheckpointConfig(None, 10), "need a filename"),
        (lambda f, learner: C.TestConfig(DATA), "needs the criterion"),
    ],
)
def test_refusals(run, cause):
    criterion, _, learner = problem()
    with pytest.raises(ValueError, match=cause):
        run(criterion, learner)
