"""The learners whose trajectories are recorded. `C` is CNTK when recording, and cntk2onnx in the tests."""

import numpy as np
from scipy.sparse import csr_matrix

STEPS = 20
SWEEP = 6


def _two(C, p):
    """The first parameter is left out."""
    return [C.sgd(p[1:2], 0.3), C.adam(p[2:], 0.02, 0.8)]


def _by_graph(C, p):
    def update(parameters, gradients):
        velocities = [C.constant(0, shape=x.shape) for x in parameters]
        moved = [C.assign(v, 0.5 * v + 0.02 * g) for v, g in zip(velocities, gradients)]
        return C.combine([C.assign(x, x - v) for x, v in zip(parameters, moved)])

    return C.universal(update, p)


def _in_python(C, p):
    class Signs(C.UserLearner):
        def update(self, gradients, samples, sweep_end):
            for x, g in gradients.items():
                x.value = x.value - self.learning_rate() * (1 + sweep_end) * np.tanh(g.asarray() / samples)
            return True

    return [C.sgd(p[:1], 0.1), Signs(p[1:], C.learning_parameter_schedule([0.1, 0.5], epoch_size=10))]


EVERYWHERE = {
    "sgd": lambda C, p: C.sgd(p, 0.2),
    "momentum": lambda C, p: C.momentum_sgd(p, C.learning_parameter_schedule(0.2), C.momentum_schedule(0.9)),
    "adam": lambda C, p: C.adam(p, C.learning_parameter_schedule(0.02), C.momentum_schedule(0.9)),
}

VARIANTS = {
    "per-sample": lambda C, p: C.sgd(p, C.learning_rate_schedule([0.05, 0.02, 0.01], C.UnitType.sample, 30)),
    "by-sweep": lambda C, p: C.momentum_sgd(p, [(2, 0.3), (1, 0.1)], [0.5, 0.9]),
    "stopping": lambda C, p: C.adam(p, [0.02, 0.0, 0.5], 0.9, epoch_size=40, adamax=True),
    "reference-size": lambda C, p: C.momentum_sgd(p, C.learning_parameter_schedule(0.2), 0.9, minibatch_size=4),
    "time-constant": lambda C, p: C.momentum_sgd(
        p, C.learning_parameter_schedule_per_sample(0.01), C.momentum_as_time_constant_schedule([0, 20], 25), False
    ),
    "regularized": lambda C, p: C.momentum_sgd(p, 0.2, 0.9, True, 0.02, 0.05),
    "truncated": lambda C, p: C.sgd(p, 0.2, gradient_clipping_threshold_per_sample=0.05),
    "norm-clipped": lambda C, p: C.sgd(
        p, 0.2, gradient_clipping_threshold_per_sample=0.2, gradient_clipping_with_truncation=False
    ),
    "mean-gradient": lambda C, p: C.adam(
        p, 0.02, 0.9, True, 0.99, 0.02, 0.05, 0, 0.05, epsilon=0.01, minibatch_size=C.learners.IGNORE
    ),
    "mean-gradient-flag": lambda C, p: C.adam(
        p, C.learning_parameter_schedule_per_sample(0.02), 0.9, epsilon=0.01, use_mean_gradient=True
    ),
    "mean-gradient-scaled": lambda C, p: C.sgd(
        p, C.learning_parameter_schedule(0.2, 4), 0.02, 0.05, minibatch_size=C.learners.IGNORE
    ),
    "adamax": lambda C, p: C.adam(p, 0.02, 0.9, unit_gain=False, adamax=True, minibatch_size=8),
    "nesterov": lambda C, p: C.nesterov(p, [0.02, 0.01], [0.5, 0.9], minibatch_size=4, epoch_size=40),
    "nesterov-plain-gain": lambda C, p: C.nesterov(p, 0.02, 0.8, unit_gain=False),
    "late-momentum": lambda C, p: C.momentum_sgd(p, 0.2, [0.0, 0.9]),
    "adagrad": lambda C, p: C.adagrad(p, 0.2),
    "adagrad-unscaled": lambda C, p: C.adagrad(p, 0.05, need_ave_multiplier=False, minibatch_size=1),
    "adadelta": lambda C, p: C.adadelta(p),
    "adadelta-tuned": lambda C, p: C.adadelta(p, 2.0, 0.8, 1e-3, gradient_clipping_threshold_per_sample=0.1),
    "fsadagrad": lambda C, p: C.fsadagrad(p, 0.05, 0.9),
    "fsadagrad-tuned": lambda C, p: C.fsadagrad(p, 0.01, [0.0, 0.7], False, 0.9, 0.01, 0.01, minibatch_size=4),
    "rmsprop": lambda C, p: C.rmsprop(p, 0.2, 0.9, 1.2, 0.7, 0.05, 0.005),
    "rmsprop-unscaled": lambda C, p: C.rmsprop(p, 2.0, 0.6, 1.5, 0.5, 1.0, 1e-3, need_ave_multiplier=False),
    "universal": _by_graph,
    "user-learner": _in_python,
    "two-learners": _two,
    "reset": lambda C, p: C.sgd(p, 0.1, minibatch_size=4),
    "reset-per-sample": lambda C, p: C.sgd(p, 0.2),
}

ON_SPARSE = (
    "sgd", "momentum", "by-sweep", "late-momentum", "truncated", "nesterov-plain-gain", "adagrad", "adagrad-unscaled",
    "adadelta",
)  # fmt: skip
"""CNTK has no Adam, FSAdaGrad, RMSProp or L2 term for sparse gradients on the CPU."""

CHECKPOINT_STEP = 9
CHECKPOINTS = [("convolutional", "adam"), ("dense", "by-sweep"), ("dense", "rmsprop"), ("dense", "fsadagrad")]
"""The runs whose checkpoint from before that step is kept."""

RESETS = {
    "reset": lambda C: C.learning_parameter_schedule([0.3, 0.05], epoch_size=20),
    "reset-per-sample": lambda C: C.learning_parameter_schedule_per_sample([0.03, 0.01]),
}


def trainer_of(C, model, name):
    z, loss, metric = (C.combine([output]) for output in model.outputs)
    parameters = sorted(model.parameters, key=lambda p: p.uid)
    return C.Trainer(z, (loss, metric), dict(EVERYWHERE, **VARIANTS)[name](C, parameters))


def trajectory(C, model, trainer, name, batches):
    """After each step: the loss, the metric, the sample count, whether it updated, and all stored values."""
    statistics = (c for c in model.constants if c.name.startswith("aggregate"))
    stored = sorted(model.parameters, key=lambda p: p.uid) + sorted(statistics, key=lambda c: c.uid)
    for step, batch in batches:
        if step == 8 and name in RESETS:
            trainer.parameter_learners[0].reset_learning_rate(RESETS[name](C))
        arguments = {x: csr_matrix(batch[x.name]) if x.is_sparse else batch[x.name] for x in model.arguments}
        flagged = (arguments, batch["starts"]) if "starts" in batch else arguments
        updated = trainer.train_minibatch(flagged, is_sweep_end=(step + 1) % SWEEP == 0)
        report = [
            trainer.previous_minibatch_loss_average,
            trainer.previous_minibatch_evaluation_average,
            trainer.previous_minibatch_sample_count,
            trainer.total_number_of_samples_seen,
            trainer.parameter_learners[0].learning_rate(),
            updated,
            0 if "starts" in batch else trainer.test_minibatch(arguments),  # A test would end the sequences.
        ]
        yield report + [number for x in stored for number in x.value.ravel()]


def batches_of(data):
    """The numbered minibatches of a recording, which holds the rows of all of them end to end."""
    for step in range(STEPS):
        x, y = (data[key][data["step"] == step] for key in ("x", "y"))
        if "sequence" in data:
            owners = data["sequence"][data["step"] == step]
            x, y = ([rows[owners == i] for i in range(owners.max() + 1)] for rows in (x, y))
        flags = {"starts": data["starts"][step].tolist()} if "starts" in data else {}
        yield step, dict(x=x, y=y, **flags)
