"""Training in several processes, each on its part of every minibatch. Start them with `mpiexec`."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cntk import _mpi
from cntk.learners.learner import Arrays, Learner
from cntk.learners.schedules import whole_number
from cntk2onnx.errors import UnsupportedError

__all__ = [
    "Communicator", "DistributedLearner", "WorkerDescriptor", "block_momentum_distributed_learner",
    "data_parallel_distributed_learner", "mpi_communicator",
]  # fmt: skip

_INSTEAD = "use data_parallel_distributed_learner(learner) with its defaults, which adds up exact gradients"


@dataclass(frozen=True)
class WorkerDescriptor:
    global_rank: int
    host_id: str

    def is_main(self) -> bool:
        return self.global_rank == 0


class Communicator:
    """All the processes that were started together."""

    def __init__(self) -> None:
        self._workers = tuple(WorkerDescriptor(*each) for each in enumerate(_mpi.everyones(socket.gethostname())))

    def workers(self) -> tuple[WorkerDescriptor, ...]:
        return self._workers

    def current_worker(self) -> WorkerDescriptor:
        return self._workers[_mpi.rank()]

    def barrier(self) -> None:
        _mpi.barrier()

    def is_main(self) -> bool:
        return _mpi.rank() == 0

    @staticmethod
    def finalize() -> None:
        """Waits for all processes. MPI itself is shut down when Python exits."""
        _mpi.barrier()

    @staticmethod
    def num_workers() -> int:
        return _mpi.size()

    @staticmethod
    def rank() -> int:
        return _mpi.rank()


def mpi_communicator() -> Communicator:
    return Communicator()


class DistributedLearner(Learner):
    """A learner that a trainer gives the sum of the gradients of all processes."""

    def __init__(self, learner: Learner, distributed_after: int) -> None:
        if not isinstance(learner, Learner) or isinstance(learner, DistributedLearner):
            raise TypeError(f"expected a learner such as sgd or adam, not {learner!r:.80}")
        self.local, self._communicator = learner, Communicator()
        self.graph_parameters, self.progress_made = learner.graph_parameters, learner.progress_made
        self._distributed_after = whole_number("distributed_after", distributed_after)

    def communicator(self) -> Communicator:
        return self._communicator

    def parallelization_after(self) -> int:
        """Until it has seen this many samples, every process is to train on all of the data."""
        return self._distributed_after

    def learning_rate(self) -> float:
        return self.local.learning_rate()

    def reset_smoothed_gradients(self) -> None:
        self.local.reset_smoothed_gradients()

    def apply_gradients(self, gradients: Arrays, marks: Arrays, samples: int, sweep_end: bool, device: Any) -> bool:
        return self.local.apply_gradients(gradients, marks, samples, sweep_end, device)

    def create_checkpoint(self) -> dict[str, Any]:
        saved = self.local.create_checkpoint()
        return {"localLearners": saved, "totalNumberOfSamplesSeen": saved["sample_count"]}

    def restore_from_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        self.local.restore_from_checkpoint(checkpoint.get("localLearners", checkpoint))


def data_parallel_distributed_learner(
    learner: Learner,
    distributed_after: int = 0,
    num_quantization_bits: int = 32,
    use_async_buffered_parameter_update: bool = False,
) -> DistributedLearner:
    """Several processes then give what one gives on the joined minibatch. One process has nothing to quantize."""
    if use_async_buffered_parameter_update:
        raise UnsupportedError(f"asynchronous updates are not supported, nor were they in CNTK; {_INSTEAD}")
    if num_quantization_bits < 32 and _mpi.size() > 1:
        raise UnsupportedError(
            f"{num_quantization_bits}-bit training in several processes is not supported; {_INSTEAD}"
        )
    return DistributedLearner(learner, distributed_after)


def block_momentum_distributed_learner(
    learner: Learner,
    block_size: int,
    block_momentum_as_time_constant: float | None = None,
    use_nestrov_momentum: bool = True,
    reset_sgd_momentum_after_aggregation: bool = True,
    block_learning_rate: float = 1.0,
    distributed_after: int = 0,
) -> DistributedLearner:
    """Only for one process, where the default block momentum is 0 and a block's step is the learner's own."""
    if _mpi.size() > 1:
        raise UnsupportedError(f"block-momentum training in several processes is not supported; {_INSTEAD}")
    if block_momentum_as_time_constant or block_learning_rate != 1:
        raise UnsupportedError(f"a block momentum or a block learning rate of its own is not supported; {_INSTEAD}")
    return DistributedLearner(learner, distributed_after)
