"""A real server on a loopback port, in front of a model whose calls the test can see and hold back."""

import threading
import time
from contextlib import contextmanager

import httpx
import numpy as np

from cntk2onnx_runtime import OrtBackend, Session
from cntk2onnx_runtime.server import Limits, create_app, listen
from cntk2onnx_runtime.server.app import create_server

INFER = "/v2/models/model/infer"


class Gate(OrtBackend):
    def __init__(self, model):
        super().__init__(model, threads=1)
        self.calls = []
        self.opened = threading.Event()
        self.opened.set()

    def run(self, tensors, resident=()):
        self.calls.append(tensors)
        assert self.opened.wait(60)
        return super().run(tensors, resident)


@contextmanager
def serving(model, **limits):
    """Yields a client, and the gate in front of the model."""
    gate = Gate(model)
    app = create_app(Session.from_backend(gate), limits=Limits(**limits))
    server = create_server(app)
    with listen(port=0) as listener, connect(listener.getsockname()[1]) as client:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield client, gate
        finally:
            gate.opened.set()
            client.close()
            server.should_exit = True
            thread.join()


def connect(port):
    # Without TLS there is nothing to verify, and loading the certificates is slow.
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False, verify=False)


def message(**tensors):
    """A JSON request. Whole numbers are INT64 and others FP32."""
    arrays = {name: np.asarray(value) for name, value in tensors.items()}
    datatypes = {"i": "INT64", "f": "FP32"}
    inputs = [
        {"name": name, "shape": array.shape, "datatype": datatypes[array.dtype.kind], "data": array.ravel().tolist()}
        for name, array in arrays.items()
    ]
    return {"inputs": inputs}


def outputs(response):
    assert response.status_code == 200, response.text
    return {each["name"]: np.reshape(each["data"], each["shape"]).tolist() for each in response.json()["outputs"]}


def metric(client, name):
    lines = client.get("/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"cntk2onnx_{name} "))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
