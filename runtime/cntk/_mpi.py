"""The processes that `mpiexec` started together. A process that runs alone never loads MPI."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from cntk2onnx.core.node import Array
from cntk2onnx.errors import Error

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
"""Where the launchers of Open MPI, of MPICH, Intel MPI and MS-MPI, and of MVAPICH say how many processes there are."""


@functools.cache
def world() -> Any:
    """mpi4py's communicator of all processes, or None if there is only this one."""
    announced = next((int(os.environ[name]) for name in _SIZES if name in os.environ), None)
    if announced == 1 or (announced is None and "PMIX_RANK" not in os.environ and "mpi4py.MPI" not in sys.modules):
        return None
    try:
        from mpi4py import MPI, run
    except (ImportError, RuntimeError) as error:
        raise Error(f'training in several processes needs mpi4py ({error}): pip install "cntk2onnx[mpi]"') from error
    if announced not in (None, MPI.COMM_WORLD.size):
        raise Error(
            f"mpiexec started {announced} processes, but mpi4py sees {MPI.COMM_WORLD.size}. "
            "Use the mpiexec of the MPI library that mpi4py loads."
        )
    report = sys.excepthook

    def stop_all(*failure: Any) -> None:
        """The other processes would wait for this one for ever."""
        report(*failure)
        run.set_abort_status(1)

    sys.excepthook = stop_all
    return MPI.COMM_WORLD if MPI.COMM_WORLD.size > 1 else None


def size() -> int:
    return int(world().size) if world() else 1


def rank() -> int:
    return int(world().rank) if world() else 0


def barrier() -> None:
    if world():
        world().Barrier()


def everyones(item: Any) -> list[Any]:
    """What each process passed, by rank."""
    return list(world().allgather(item)) if world() else [item]


def from_main(array: Array) -> Array:
    copy = np.array(array, order="C")
    world().Bcast(copy.reshape(-1))
    return copy


def sums(arrays: Sequence[Array]) -> list[Array]:
    """Each array, added up over all processes. There is one exchange for each data type."""
    results = list(arrays)
    if not world():
        return results
    for dtype in dict.fromkeys(array.dtype for array in arrays):
        places = [place for place, array in enumerate(arrays) if array.dtype == dtype]
        own = np.concatenate([arrays[place].ravel() for place in places])
        total = np.empty_like(own)
        world().Allreduce(own, total)
        for place, part in zip(places, np.split(total, np.cumsum([arrays[i].size for i in places])), strict=False):
            results[place] = part.reshape(arrays[place].shape)
    return results
