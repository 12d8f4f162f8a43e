import pytest

from cntk2onnx.semantics import user


@pytest.fixture(autouse=True)
def forget_registrations():
    yield
    user.equivalents.clear()
    user.deserializers.clear()
