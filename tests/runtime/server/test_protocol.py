import gzip
import json
import socket
import zlib

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from cntk2onnx_runtime.server.limits import RefusalError
from cntk2onnx_runtime.server.protocol import JSON_LENGTH_HEADER, TensorSpec, decode_request
from tests.runtime import models
from tests.runtime.server.serving import INFER, message, metric, outputs, serving

GOOD = message(x=[[[1.0, 2.0], [3.0, 4.0]]], time_lengths=[2])
GOOD_TEXT = json.dumps(GOOD).encode()
LIMITS = {"max_body_bytes": 4000, "max_sequence_length": 5, "max_frames": 12, "body_timeout": 1}


@pytest.fixture(scope="module")
def client():
    with serving(models.running_sum(), **LIMITS) as (client, _):
        yield client


@pytest.fixture
def triton_client(client):
    with triton.InferenceServerClient(f"127.0.0.1:{client.base_url.port}") as connection:
        yield connection


def changed(**fields):
    return {"inputs": [GOOD["inputs"][0] | fields, GOOD["inputs"][1]]}


def test_health_and_metadata(triton_client):
    assert triton_client.is_server_live() and triton_client.is_server_ready()
    assert triton_client.is_model_ready("model") and triton_client.is_model_ready("model", "1")
    assert not triton_client.is_model_ready("other") and not triton_client.is_model_ready("model", "2")
    assert triton_client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    assert triton_client.get_model_metadata("model")["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1, -1, 2]},
        {"name": "time_lengths", "datatype": "INT64", "shape": [-1]},
    ]
    with pytest.raises(triton.InferenceServerException, match="no model with the name 'other'"):
        triton_client.infer("other", [])


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary_out", [False, True, None])
@pytest.mark.parametrize("binary_in", [False, True])
def test_tritonclient(triton_client, binary_in, binary_out, compression):
    x = np.float32([[[1, np.inf], [0.1, -np.inf]], [[5, -np.inf], [np.nan, 9]]])
    inputs = [
        triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x, binary_in),
        triton.InferInput("time_lengths", [2], "INT64").set_data_from_numpy(np.int64([2, 1])),
    ]
    wanted = None if binary_out is None else [triton.InferRequestedOutput("y", binary_out)]
    result = triton_client.infer(
        "model", inputs, outputs=wanted, request_id="7", request_compression_algorithm=compression
    )
    assert_array_equal(result.as_numpy("y"), np.float32([[[1, np.inf], [1.1, np.nan]], [[5, -np.inf], [0, 0]]]))
    assert (result.as_numpy("y_lengths") is None) == (wanted is not None)
    assert result.get_response()["id"] == "7"


def test_numbers_that_json_lacks_are_strings(client):
    response = client.post(INFER, json=changed(data=[[["Infinity", "-Infinity"], [1, "NaN"]]]))
    assert outputs(response)["y"] == [[["Infinity", "-Infinity"], ["Infinity", "NaN"]]]


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ([], 400, "request: Input should be an object"),
        ({}, 400, "request.inputs: Field required"),
        ({"inputs": GOOD["inputs"][:1]}, 400, "the model takes 'x', 'time_lengths', not 'x'"),
        ({"inputs": GOOD["inputs"] * 2}, 400, "the model takes"),
        (GOOD | {"outputs": [{"name": "z"}]}, 400, "returns 'y', 'y_lengths', not 'z'"),
        (GOOD | {"parameters": {"sequence_id": 3}}, 400, "extension"),
        (changed(datatype="FP64"), 400, "not FP32"),
        (changed(shape=[1, 1, 4]), 400, "does not fit [-1, -1, 2]"),
        (changed(shape=[1, 2.0, 2]), 400, "request.inputs.0.shape.1"),
        (changed(shape=[0, 2, 2], data=[]), 400, "at least 1"),
        (changed(shape=[10**15, 10**15, 2]), 400, "the data has 4"),
        (changed(data=None), 400, "either data or"),
        (changed(data=[1, 2, 3, None]), 400, "item 3"),
        (changed(data=[1, "2", 3, 4]), 400, "item 1"),
        (changed(data=[True, 2, 3, 4]), 400, "item 0"),
        (changed(data=[[[1], [2, 3, 4]]]), 400, "nested data"),
        (changed(data=[1, 2, 3, 1e39]), 400, "too large"),
        (changed(data=None, parameters={"binary_data_size": 15}), 400, "takes 16 bytes"),
        (changed(data=None, parameters={"binary_data_size": 16}), 400, "has 0 left"),
        (message(x=np.ones((1, 2, 2)), time_lengths=[3]), 400, "do not fit"),
        (message(x=np.ones((1, 2, 2)), time_lengths=[1, 1]), 400, "do not fit"),
        (message(x=np.ones((1, 2, 2)), time_lengths=[-1]), 400, "none negative"),
        (message(x=np.ones((2, 2, 2)), time_lengths=[2, 0]), 400, "sequence 1 is empty"),
        (message(x=np.ones((1, 6, 2)), time_lengths=[6]), 413, "6 frames, over the limit of 5"),
        (message(x=np.ones((3, 5, 2)), time_lengths=[1, 5, 1]), 413, "15 frames with padding"),
    ],
)
def test_bad_requests(client, request_, status, cause):
    response = client.post(INFER, json=request_)
    assert (response.status_code, cause in response.json()["error"]) == (status, True), response.text


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"", {}, 400, "not JSON"),
        (b"\xff", {}, 400, "not JSON"),
        (b"[" * 3000, {}, 400, "not JSON"),
        (GOOD_TEXT, {JSON_LENGTH_HEADER: "-1"}, 400, JSON_LENGTH_HEADER),
        (GOOD_TEXT, {JSON_LENGTH_HEADER: "3000"}, 400, JSON_LENGTH_HEADER),
        (GOOD_TEXT + b"more", {JSON_LENGTH_HEADER: str(len(GOOD_TEXT))}, 400, "4 bytes that belong to no input"),
        (GOOD_TEXT, {"Origin": "null"}, 403, "web pages"),
        (GOOD_TEXT, {"Content-Encoding": "br"}, 415, "neither gzip nor deflate"),
        (GOOD_TEXT, {"Content-Encoding": "gzip"}, 400, "does not decompress"),
        (gzip.compress(GOOD_TEXT)[:-1], {"Content-Encoding": "gzip"}, 400, "ends inside"),
        (gzip.compress(GOOD_TEXT) + b" ", {"Content-Encoding": "gzip"}, 400, "goes on after"),
        (GOOD_TEXT.ljust(4001), {}, 413, "limit of 4000 bytes"),
        ([GOOD_TEXT, *[b" " * 1000] * 4], {}, 413, "limit of 4000 bytes"),  # Chunked, with no length up front.
        (zlib.compress(GOOD_TEXT.ljust(10**6)), {"Content-Encoding": "deflate"}, 413, "limit of 4000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_bodies(client, body, headers, status, cause):
    response = client.post(INFER, content=body, headers=headers)
    assert (response.status_code, cause in response.json()["error"]) == (status, True), response.text
    at_the_limit = client.post(INFER, content=(b"\xef\xbb\xbf" + GOOD_TEXT).ljust(4000))
    assert outputs(at_the_limit) == {"y": [[[1, 2], [4, 6]]], "y_lengths": [2]}


@pytest.mark.parametrize(("length", "status"), [(10**9, b"413"), (10, b"408")])
def test_a_body_that_never_comes(client, length, status):
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as connection:
        connection.sendall(f"POST {INFER} HTTP/1.1\r\nHost: here\r\nContent-Length: {length}\r\n\r\n".encode())
        assert connection.recv(100).split()[1] == status


def test_other_routes_answer_in_the_protocols_form(client):
    assert client.get("/docs").json() == {"error": "Not Found"}
    assert client.get(INFER).json() == {"error": "Method Not Allowed"}


def test_metrics_count_by_status():
    with serving(models.running_sum()) as (client, _):
        for request in (GOOD, GOOD, {}):
            client.post(INFER, json=request)
        assert metric(client, 'requests_total{status="200"}') == metric(client, "call_seconds_count") == 2
        assert metric(client, 'requests_total{status="400"}') == 1
        assert metric(client, "queue_depth") == 0


_JSON = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2), st.lists)


@given(st.lists(_JSON, min_size=2, max_size=2) | st.lists(st.integers(), min_size=2, max_size=2))
def test_indices_are_read_exactly_or_refused(data):
    body = bytearray(json.dumps({"inputs": [{"name": "i", "shape": [2], "datatype": "INT64", "data": data}]}).encode())
    inputs = {"i": TensorSpec("i", "int64", (None,))}
    if all(type(item) is int and -(2**63) <= item < 2**63 for item in data):
        assert decode_request(body, None, inputs, {}).tensors["i"].tolist() == data
    else:
        with pytest.raises(RefusalError):
            decode_request(body, None, inputs, {})


def test_a_portable_file_is_served_without_lengths():
    with serving(models.portable_sum("ids", 2, total=True)) as (client, _):
        assert client.get("/v2/models/model").json()["inputs"] == [{"name": "x", "datatype": "INT64", "shape": [-1, 2]}]
        found = outputs(client.post(INFER, json=message(x=[[0, 1], [1, 1]])))
        assert found == {"y": [[[1, 0], [1, 1]], [[0, 1], [0, 2]]], "z": [[1, 1], [0, 2]]}
        assert "index -1 is outside" in client.post(INFER, json=message(x=[[0, -1]])).json()["error"]


def test_ids_are_ids_whatever_their_number():
    with serving(models.doubler("batch", "ids")) as (client, _):
        assert outputs(client.post(INFER, json=message(x=[0, 0, 1, 0]))) == {
            "y": (2 * np.eye(4)[[0, 0, 1, 0]]).tolist()
        }
