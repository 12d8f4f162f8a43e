"""A training script for `mpiexec`. Each process writes what it ended with into the folder that it is given."""

import sys
from pathlib import Path

import numpy as np
from scipy.sparse import csr_matrix

import cntk as C

WORDS, SAMPLES = 12, 21


def train(folder):
    """The last minibatch of each sweep has one sample, so all processes but one get none."""
    rank, random = C.Communicator.rank(), np.random.default_rng(0)
    words = random.integers(WORDS, size=SAMPLES)
    data = csr_matrix(np.eye(WORDS, dtype=np.float32)[words]), np.eye(2, dtype=np.float32)[words % 2]
    x, y = C.input_variable(WORDS, is_sparse=True), C.input_variable(2)
    table, weights = (C.parameter(shape, C.normal(1, seed=rank)) for shape in [(WORDS, 3), (3, 2)])
    z = C.times(C.tanh(C.times(x, table)), weights)
    learners = [C.momentum_sgd([table], [0.5, 0.1], 0.9), C.adam([weights], 0.05, 0.9, minibatch_size=4)]
    learners = [C.data_parallel_distributed_learner(each, distributed_after=5) for each in learners]
    criterion = C.combine([C.cross_entropy_with_softmax(z, y), C.classification_error(z, y)])
    for epochs in (2, 3):
        result = criterion.train(
            data,
            minibatch_size=5,
            parameter_learners=learners,
            max_epochs=epochs,
            callbacks=[C.CheckpointConfig(folder / "model"), C.TestConfig(data, 4, criterion=criterion)],
        )
    summary = result.epoch_summaries[-1]
    numbers = [summary.loss, summary.metric, summary.samples, result.test_summary.metric, result.test_summary.samples]
    return np.concatenate([numbers, table.value.ravel(), weights.value.ravel()])


def refuses(make):
    try:
        make(C.sgd([C.parameter(1)], 0.1))
    except ValueError as error:
        return "use data_parallel_distributed_learner" in str(error)
    return False


if __name__ == "__main__":
    assert refuses(lambda learner: C.data_parallel_distributed_learner(learner, num_quantization_bits=1))
    assert refuses(lambda learner: C.block_momentum_distributed_learner(learner, 100))
    np.save(Path(sys.argv[1], f"{C.Communicator.rank()}.npy"), train(Path(sys.argv[1])))
    C.Communicator.finalize()
