import pickle

import pytest

import cntk as C
from cntk import device
from cntk.tests.test_utils import set_device_from_pytest_env


@pytest.fixture(autouse=True)
def fresh_settings(monkeypatch):
    monkeypatch.setattr(device._settings, "default", None)
    monkeypatch.setattr(device._settings, "excluded", set())


def test_the_chosen_device_is_the_one_that_runs(monkeypatch):
    monkeypatch.setenv("TEST_DEVICE", "cpu")
    set_device_from_pytest_env()
    chosen = C.use_default_device()
    assert (chosen, chosen.type(), chosen.id(), str(chosen)) == (C.cpu(), C.DeviceKind.CPU, 0, "CPU")
    assert pickle.loads(pickle.dumps(chosen)) == C.cpu()
    assert (C.constant(2) + 3).eval() == 5


def test_a_gpu_that_is_not_there_is_an_error():
    with pytest.raises(ValueError, match=r"GPU device id \(99\) is invalid"):
        C.gpu(99)


def test_gpus_are_listed_and_chosen_by_number(monkeypatch):
    monkeypatch.setattr(device, "_gpu_count", lambda: 2)
    monkeypatch.setattr(device, "check_device", lambda name: None)
    assert list(map(device.session_device, C.all_devices())) == ["cuda:0", "cuda:1", "cpu"]
    assert C.use_default_device() == C.cpu()
    C.set_excluded_devices([C.cpu(), C.gpu(0)])
    assert not C.try_set_default_device(C.gpu(0))
    assert device.session_device(None) == "cuda:1"
    assert C.try_set_default_device(C.gpu(1))
    assert (C.use_default_device().type(), C.use_default_device().id()) == (C.DeviceKind.GPU, 1)
