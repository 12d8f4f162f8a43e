import pytest

from cntk2onnx.lowering.ops import user


@pytest.fixture(autouse=True)
def forget_registrations():
    yield
    user.equivalents.clear()
    user.deserializers.clear()
