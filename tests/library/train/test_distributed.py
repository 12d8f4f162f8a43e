import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cntk as C
from cntk import _mpi

SCRIPT = Path(__file__).with_name("in_processes.py")
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


@pytest.mark.skipif(MPIEXEC is None, reason="needs MPI")
def test_two_processes_give_what_one_gives(tmp_path):
    local = {"MPIR_CVAR_CH3_INTERFACE_HOSTNAME": "127.0.0.1", "UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
    launcher = Path(MPIEXEC).resolve()
    local["LD_LIBRARY_PATH"] = str(launcher.parents[1] / "lib")  # mpi4py must load the library of this launcher.
    command = [launcher, "-localhost", "127.0.0.1", "-n", "2", sys.executable, SCRIPT, tmp_path]
    subprocess.run(command, check=True, timeout=120, env=os.environ | local)
    alone = runpy.run_path(str(SCRIPT))["train"](tmp_path / "alone")
    first, second = (np.load(tmp_path / f"{rank}.npy") for rank in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, alone, atol=1e-5)
    assert first[2] == first[4] == 21


def test_one_process_needs_no_mpi(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    _mpi.world.cache_clear()
    learner = C.block_momentum_distributed_learner(C.sgd([C.parameter(1)], 0.1), 100)
    assert (C.Communicator.num_workers(), learner.communicator().current_worker().global_rank) == (1, 0)

    monkeypatch.setenv("PMI_SIZE", "2")
    _mpi.world.cache_clear()
    with pytest.raises(ValueError, match=r"cntk2onnx\[mpi\]"):
        C.Communicator.num_workers()
